"""Runs one past step of a run again."""
