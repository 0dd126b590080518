"""Makes the user's loaders repeatable, and takes them back to where they stood."""

from unpause.data.loaders import Loaders, peek_batch_size

__all__ = ["Loaders", "peek_batch_size"]
