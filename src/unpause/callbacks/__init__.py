"""Callbacks for the work around the training loop. Each also works on a plain Lightning Trainer."""

from unpause.callbacks.configured import from_config as from_config
from unpause.callbacks.ema import EMA
from unpause.callbacks.gradient_norms import GradientNorms
from unpause.callbacks.guard import Guard
from unpause.callbacks.media import Media
from unpause.callbacks.parameter_counts import ParameterCounts
from unpause.callbacks.pictures import save_image
from unpause.callbacks.stages import Stages
from unpause.callbacks.tell_epoch import TellEpoch
from unpause.callbacks.videos import save_video

__all__ = [
    "EMA",
    "GradientNorms",
    "Guard",
    "Media",
    "ParameterCounts",
    "Stages",
    "TellEpoch",
    "save_image",
    "save_video",
]
