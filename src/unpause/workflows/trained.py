"""A run's weights and model, for a later stage, an evaluation or an export."""

import os
from pathlib import Path
from typing import Any

import torch

from unpause import compat, terminal
from unpause.bridge.targets import Builder
from unpause.config.load import load_stored
from unpause.errors import Refused
from unpause.runs.choose import choose_checkpoint
from unpause.runs.folder import find_run
from unpause.state.generators import generators_kept, seed_all
from unpause.weights.locating import locate
from unpause.weights.names import unwrapped
from unpause.weights.reading import Weights, read_weights

Which = str | int | os.PathLike[str]


def load_weights(source: str | os.PathLike[str], *, checkpoint: Which | None = None, ema: bool = False) -> Weights:
    """The state dict in a run, a file or hf://OWNER/MODEL, on the CPU. No code in the file is run.

    For a run, `checkpoint` is "last" (the default), "best" or a step. `ema` takes the averaged weights.
    """
    path = locate(os.fspath(source), None if checkpoint is None else str(checkpoint))
    return {unwrapped(key): value for key, value in read_weights(path, ema=ema).items()}


def load_model(run: str | os.PathLike[str], *, checkpoint: Which = "last", ema: bool = False) -> Any:
    """The run's LightningModule with its trained weights, on the CPU and in eval mode.

    It is built from the run's config, which is trusted as code is. The global random generators are left as they were.
    """
    folder = find_run(os.fspath(run))
    path = choose_checkpoint(folder, str(checkpoint))
    config = load_stored(folder.resolved).config
    with generators_kept(), compat.prepare(config):
        seed_all(config.seed)
        model = Builder(run_dir=str(folder.path)).build(config.model, "model")
        model.configure_model()
        put_weights(model, read_weights(path, ema=ema), path)
    return model.eval()


def put_weights(model: torch.nn.Module, weights: Weights, path: Path) -> None:
    """Loads all of the model's weights or refuses, so that no layer is left untrained."""
    own = {unwrapped(key): key for key in model.state_dict()}
    renamed = {own.get(unwrapped(key), key): value for key, value in weights.items()}
    missing, unexpected = model.load_state_dict(renamed, strict=False)
    if missing or unexpected:
        raise Refused(f"{path} does not fit the model: {terminal.name_some(missing + unexpected)}")
