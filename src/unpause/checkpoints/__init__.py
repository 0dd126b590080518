"""Checkpoint files: snapshot, write, check, retain."""
