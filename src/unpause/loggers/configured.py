"""The loggers that a config names."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

from unpause.bridge.namespace import NAMES, derives_from
from unpause.bridge.targets import Builder, is_node
from unpause.config.schema import Config
from unpause.errors import Refused
from unpause.loggers.csv import Csv
from unpause.loggers.settings import checked_settings
from unpause.loggers.tensorboard import TensorBoard
from unpause.loggers.wandb import Wandb
from unpause.runs.folder import RunFolder


def check_config(config: Config) -> None:
    """Refuses an unknown logger or key, and a missing package. It imports none of them."""
    for name, values in config.loggers.items():
        if isinstance(values, Mapping) and not is_node(values):
            checked_settings(name, values)


def from_config(config: Config, folder: RunFolder, step: int, namespace: str = NAMES[0]) -> list[Any]:
    """`step` counts the steps already done. A built-in logger touches no file before the Trainer starts."""
    loggers = []
    for name, values in config.loggers.items():
        if is_node(values) or not isinstance(values, Mapping):  # from Python, it may be built already
            loggers.append(_from_node(values, f"loggers.{name}", Builder(namespace, str(folder.path))))
            continue
        settings = checked_settings(name, values)
        if name == "tensorboard":
            loggers.append(_on_lightning(TensorBoard, namespace, "TensorBoardLogger")(settings, folder, step))
        elif name == "wandb":
            loggers.append(_on_lightning(Wandb, namespace, "WandbLogger")(settings, folder, config.plain()))
        else:
            loggers.append(_on_lightning(Csv, namespace, "Logger")(folder))
    return loggers


def _from_node(node: Any, key: str, builder: Builder) -> Any:
    builder.check(node, key)
    logger = builder.build(node, key)
    if not derives_from(logger, "Logger"):
        raise Refused(f"{key} builds a {type(logger).__name__}, and it must be a Lightning Logger.")
    return logger


@functools.cache
def _on_lightning(behaviour: type, namespace: str, base: str) -> type:
    """Models test their logger's class, under the name by which they import Lightning."""
    bases = behaviour, getattr(importlib.import_module(f"{namespace}.loggers"), base)
    return type(behaviour.__name__, bases, {"__module__": behaviour.__module__})
