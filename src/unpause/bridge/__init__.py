"""Between unpause and Lightning: its two import names, and objects built from `_target_`."""
