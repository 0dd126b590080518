"""A LightningModule for sequence models, to use as it is or to subclass."""

from unpause.sequence.model import SequenceModel
from unpause.sequence.task import Task

__all__ = ["SequenceModel", "Task"]
