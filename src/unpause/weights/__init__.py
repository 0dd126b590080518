"""Weights files: finding and reading them, fitting them to a model, and writing them."""
