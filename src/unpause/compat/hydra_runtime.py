"""What code asks of Hydra while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf, read_write


@contextmanager
def answering_for_hydra() -> Iterator[None]:
    if find_spec("hydra") is None:  # Then the user's code cannot ask either.
        yield
        return
    from hydra.conf import HydraConf
    from hydra.core.hydra_config import HydraConfig

    holder = HydraConfig.instance()
    before = holder.cfg
    answers = OmegaConf.create({"hydra": OmegaConf.structured(HydraConf)})
    answers.hydra.job.name = "train"
    answers.hydra.runtime.cwd = answers.hydra.runtime.output_dir = answers.hydra.run.dir = str(Path.cwd())
    holder.set_config(answers)
    try:
        yield
    finally:
        holder.cfg = before


def set_output_dir(folder: str) -> None:
    if find_spec("hydra") is None:
        return
    from hydra.core.hydra_config import HydraConfig

    if HydraConfig.initialized():
        answers: Any = HydraConfig.get()
        with read_write(answers):
            answers.runtime.output_dir = answers.run.dir = folder
