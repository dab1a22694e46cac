"""How the outputs of a PyTorch model's submodules are recorded. Importing these files needs PyTorch."""
