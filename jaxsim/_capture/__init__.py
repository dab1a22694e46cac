"""Activations from the models of four frameworks, and their collection over many batches."""
