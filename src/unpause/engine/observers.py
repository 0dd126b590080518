"""The engine's own callback and logger. They subclass one import name of Lightning, and the other accepts them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from unpause.bridge.internals import saving
from unpause.bridge.namespace import derives_from
from unpause.engine.progress import Progress
from unpause.runs.folder import RunFolder


class EvaluationObserver(Callback):
    """Books and shows the time spent on validation and testing."""

    def __init__(self, progress: Progress, on_batch: Callable[[], None]) -> None:
        self._progress, self._on_batch = progress, on_batch
        self._before = "training"

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before = self._progress.switch("validating")

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._progress.activity = f"{'testing' if trainer.testing else 'validating'}, batch {batch_idx + 1}"
        if not trainer.sanity_checking:
            self._progress.tick()
        self._on_batch()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._progress.switch(self._before)
        self._progress.activity = ""
        self._progress.validated = trainer.state.fn == "fit" and not trainer.sanity_checking

    on_test_start, on_test_batch_end, on_test_end = on_validation_start, on_validation_batch_end, on_validation_end


class UserCheckpoints(Callback):
    """Keeps the files of a user's ModelCheckpoint apart from the run's own. Its setup comes before theirs."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for callback in trainer.callbacks:
            if derives_from(callback, "ModelCheckpoint"):
                saving.keep_file_names(callback)
                ours = self._folder.checkpoints.resolve()
                if callback.dirpath is None or Path(callback.dirpath).resolve() == ours:
                    callback.dirpath = str(ours / "user")
        # It has no other work, and each callback costs time at every hook.
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]


class MetricsLogger(Logger):
    """Hands each row to metrics.jsonl."""

    def __init__(self, folder: RunFolder, write: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._folder, self._write = folder, write

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self._folder.path)

    log_dir = root_dir = save_dir

    @property
    def experiment(self) -> Any:
        raise AttributeError("self.logger.experiment needs a logger. Add `loggers: [tensorboard]` to the config.")

    def log_hyperparams(self, params: Any, *arguments: Any, **keywords: Any) -> None:
        """The folder holds the whole config."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._write({name: value.tolist() if hasattr(value, "tolist") else value for name, value in metrics.items()})
