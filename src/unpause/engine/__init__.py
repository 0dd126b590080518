"""Builds the Trainer; save points, run state, stopping."""
