"""Files and overrides to one checked Config. Loads without torch."""
