"""The terminal's side of `ls`, `show` and `diff`."""
