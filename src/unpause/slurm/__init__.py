"""Batch scripts, the job's environment, requeue. Loads without torch."""
