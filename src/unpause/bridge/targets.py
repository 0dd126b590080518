"""Objects from config nodes."""
