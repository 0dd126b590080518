"""Launches in a scratch folder, watched by a probe: what `verify` and `replay` are made of."""
