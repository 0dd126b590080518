"""A run's weights and model, for a later stage, an evaluation or an export."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from unpause import compat, terminal
from unpause.bridge.internals.saving import all_buffers
from unpause.bridge.targets import Builder
from unpause.checkpoints import files
from unpause.config.load import load_stored
from unpause.config.schema import Config, Torch
from unpause.engine import building
from unpause.engine.parts import fit_buffers, put_buffer
from unpause.errors import Refused
from unpause.runs.choose import choose_checkpoint
from unpause.runs.folder import RunFolder, find_run
from unpause.state.attributes import Attributes
from unpause.state.generators import generators_kept
from unpause.weights.loading import load_all
from unpause.weights.locating import locate, shortened
from unpause.weights.names import strip_wrappers, unwrapped
from unpause.weights.reading import EMA_ENTRY, Weights, read_checkpoint, read_weights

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
    only_the_model: dict[str, Any] = {"data": None, "callbacks": {}, "trainer": {}, "torch": Torch()}
    config = load_stored(folder.resolved).config.model_copy(update=only_the_model)
    with generators_kept(), building.importable(config), compat.prepare(config):
        builder = building.checked_builder(config, Builder(run_dir=str(folder.path)))
        model = building.build_objects(config, builder)[0].model
        trained = Trained(folder, path, ema)
        # These hooks may need a Trainer, so they run only for a model that makes its layers in them.
        for make_layers in lambda: model.setup("fit"), model.configure_model:
            if trained.has_more_layers_than(model):
                make_layers()
        trained.load_into(model)
        trained.restore_attributes(model, watch_attributes({"model": model}, config))
    return model.eval()


def watch_attributes(roots: dict[str, Any], config: Config, overridden: Iterable[str] = ()) -> Attributes:
    """Comes after the loading hooks, or restoring would undo what they set."""
    present = {name: root for name, root in roots.items() if root is not None}
    return Attributes(present, int(config.state.limit_mb * 2**20), [*config.state.exclude, *overridden])


class Trained:
    """What a checkpoint knows of the model, without the state that only further training needs."""

    def __init__(self, folder: RunFolder, path: Path, ema: bool) -> None:
        self.path = shortened(path)
        # A run's own files are trusted as its config is. No other file gets to run code.
        self.is_the_runs = path.resolve().parent == folder.checkpoints.resolve()
        if self.is_the_runs:
            self._checkpoint = files.load(path)
        else:
            self._weights = strip_wrappers(read_weights(path, ema=ema))
            self._checkpoint = read_checkpoint(path) or {}
        if self._checkpoint:
            if ema and not self._checkpoint.get(EMA_ENTRY):
                raise Refused(f"{self.path} holds no averaged weights: it was not trained with the `ema` section.")
            self._weights = self._checkpoint["state_dict"]
            self._weights.update(self._checkpoint[EMA_ENTRY] if ema else {})
        self.own: dict[str, Any] = self._checkpoint.get(files.OWN_KEY, {})

    def has_more_layers_than(self, model: Any) -> bool:
        known = {unwrapped(name) for name, _ in model.named_modules(remove_duplicate=False)}
        return any(unwrapped(key).rpartition(".")[0] not in known for key in self._weights)

    def load_into(self, model: Any) -> None:
        if self._checkpoint:
            model.on_load_checkpoint(self._checkpoint)
        weights = self._checkpoint.get("state_dict", self._weights)
        fit_buffers(model, weights)
        load_all(model, weights, self.path)

    def load_into_others(self, trainer: Any) -> None:
        """The data module and the callbacks, as Lightning would."""
        if (state := self._checkpoint.get(type(trainer.datamodule).__qualname__)) is not None:
            trainer.datamodule.load_state_dict(state)
        for callback in trainer.callbacks if self._checkpoint else ():
            callback.on_load_checkpoint(trainer, trainer.lightning_module, self._checkpoint)
            if state := self._checkpoint.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(state)

    def restore_attributes(self, model: Any, attributes: Attributes) -> None:
        """What training left outside the state dict, as the first rank had it."""
        if not self.own:
            return
        saved = self.own["ranks"][0]
        if not self.is_the_runs:  # restoring an object imports its class
            terminal.warn(f"Plain attributes come back only from the run's own files, so not from {self.path}.")
        for caveat in attributes.restore(saved["attributes"]) if self.is_the_runs else ():
            if caveat.startswith("model"):
                terminal.warn(f"The model is not quite as it was trained: {caveat}.")
        values = saved["tensors"]["values"]
        for name, (owner, own_name, _) in all_buffers(model).items():
            if f"model.{name}" in values:
                put_buffer(owner, own_name, values[f"model.{name}"], model.device)
