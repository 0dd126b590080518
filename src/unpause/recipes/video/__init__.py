"""The classes that runs of format 1 name in their stored configs. New runs take those in `vista`."""
