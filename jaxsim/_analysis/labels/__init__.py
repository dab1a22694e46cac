"""The class structure of single layers."""
