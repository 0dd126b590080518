"""Run state that Lightning does not save, as tensors and primitives."""
