"""A model that builds on the frozen network of an earlier run."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

import unpause
from unpause import Refused
from unpause.recipes.clips.scored import Scored


class LaterStage(Scored):
    """Holds the earlier run's `network` as `self.earlier`, with the sizes that it was trained at.

    Checkpoints carry its weights and its `settings`, so only the first launch needs the earlier run.
    """

    recipe: ClassVar[str]
    earlier_recipe: ClassVar[str]
    """Also the name of the setting that gives the run."""
    earlier_class: ClassVar[type[nn.Module]]
    earlier: Any

    def __init__(self, run: str | None) -> None:
        super().__init__()
        if run is None:
            raise Refused(f"recipe:{self.recipe} needs a trained model.{self.earlier_recipe}. {self._commands()}")
        self.earlier_run = str(run)
        # A checkpoint may yet supply it. If none does, require_earlier says what is wrong.
        with suppress(Refused):
            self._load_earlier()

    def require_earlier(self) -> None:
        """Call this from `configure_optimizers`, the first hook after a checkpoint is loaded."""
        if not hasattr(self, "earlier"):
            self._load_earlier()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["earlier_stage"] = {"run": self.earlier_run, "settings": self.earlier.settings}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        run, settings = checkpoint["earlier_stage"]["run"], checkpoint["earlier_stage"]["settings"]
        # By the last name alone, so that the runs may move.
        if Path(run).name != Path(self.earlier_run).name:
            raise Refused(
                f"These weights were trained with model.{self.earlier_recipe}={run}, and carry a copy of it. "
                f"To use {self.earlier_run}, start a new run."
            )
        if not hasattr(self, "earlier") or self.earlier.settings != settings:
            self.earlier = self.earlier_class(**settings).requires_grad_(False).eval().to(self.device)

    def _load_earlier(self) -> None:
        try:
            network = getattr(unpause.load_model(self.earlier_run), "network", None)
        except Refused as refusal:
            raise Refused(f"model.{self.earlier_recipe}: {refusal} {self._commands()}") from None
        # By name, since `unpause new` makes a copy of the class.
        if network is None or type(network).__name__ != self.earlier_class.__name__:
            raise Refused(f"{self.earlier_run} is not a run of recipe:{self.earlier_recipe}. {self._commands()}")
        self.earlier = network.requires_grad_(False)

    def _commands(self) -> str:
        name = self.earlier_recipe
        return (
            f"Train one:\n  unpause train recipe:{name} -n {name}\nThen add model.{name}=runs/{name} to this command."
        )
