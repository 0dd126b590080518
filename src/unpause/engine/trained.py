"""Puts a finished run's weights and attributes into a model that has not trained in this process."""

from pathlib import Path
from typing import Any

from unpause.bridge.internals import loops, saving
from unpause.checkpoints import files
from unpause.config.schema import Config
from unpause.engine.building import Objects
from unpause.engine.parts import fit_buffers
from unpause.errors import Refused
from unpause.state.attributes import Attributes
from unpause.state.generators import seed_all


def load_trained(trainer: Any, objects: Objects, config: Config, path: Path) -> None:
    """Goes through the setup of `fit`, since a model may make its layers there."""
    own = files.read_own(path)
    assert own is not None
    watched: list[Attributes] = []

    def built() -> None:
        watched.append(Attributes({"model": trainer.lightning_module}, int(config.state.limit_mb * 2**20)))

    def loaded(checkpoint: dict[str, Any]) -> None:
        fit_buffers(trainer.lightning_module, checkpoint.get("state_dict", {}))
        stored = checkpoint.get("state_dict", {})
        for name, tensor in trainer.lightning_module.state_dict().items():
            if name in stored and hasattr(tensor, "shape") and tensor.numel() and tensor.shape != stored[name].shape:
                raise Refused(f"{path} holds {name} in another shape. Use another run_dir, or fresh=True.")

    def running() -> None:
        watched[0].restore(own["ranks"][0]["attributes"])

    loops.on_built(trainer, built, lambda: None, running)
    saving.on_load(trainer, loaded, optimizers_fit=lambda: False)
    seed_all(config.seed, "setup")
    with loops.skip_loop(trainer):
        trainer.fit(objects.model, datamodule=objects.data, ckpt_path=str(path), weights_only=False)
