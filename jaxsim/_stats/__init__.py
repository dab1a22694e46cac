"""Permutation tests, and what leaving out a sample changes."""
