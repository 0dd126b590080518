"""The callbacks that a config switches on."""

from pytorch_lightning import Callback

from unpause.callbacks.ema import EMA
from unpause.callbacks.guard import Guard
from unpause.callbacks.learning_rate import LearningRate
from unpause.callbacks.media import Media
from unpause.config.schema import Config


def from_config(config: Config) -> list[Callback]:
    """The order matters: the guard repairs buffers before they are averaged, and the pictures show the result.

    Media goes below the Trainer's root folder, which for an evaluation is not the run's own.
    """
    callbacks: list[Callback] = []
    if config.guard is not None:
        callbacks.append(Guard(**config.guard.model_dump(exclude={"timeout"})))
    if config.ema is not None:
        callbacks.append(EMA(**config.ema.model_dump()))
    if config.media is not None:
        callbacks.append(Media(**config.media.model_dump()))
    return [*callbacks, LearningRate()]
