"""The callbacks that a config switches on."""

from collections.abc import Mapping

from pytorch_lightning import Callback

from unpause.callbacks.ema import EMA
from unpause.callbacks.guard import Guard
from unpause.callbacks.learning_rate import LearningRate
from unpause.callbacks.media import Media
from unpause.config.schema import Config
from unpause.errors import Refused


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
    _refuse_doubles(config, [type(callback).__name__ for callback in callbacks])
    return [*callbacks, LearningRate()]


def _refuse_doubles(config: Config, kinds: list[str]) -> None:
    for name, node in config.callbacks.items():
        package, _, kind = str(node.get("_target_") if isinstance(node, Mapping) else "").rpartition(".")
        if package.startswith("unpause.callbacks") and kind in kinds:
            raise Refused(
                f"callbacks.{name} is a second {kind}, beside that of the `{kind.lower()}` section."
                " Remove it, and put its settings in that section."
            )
