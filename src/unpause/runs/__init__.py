"""The run folder on disk. Loads without torch."""
