"""The only code that touches private names of Lightning or torch."""
