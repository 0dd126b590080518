"""A StatePart for all that optimizers and schedulers hold, which their `state_dict` may leave out or fail to load."""

from collections.abc import Container, Sequence
from typing import Any

from pytorch_lightning import Trainer
from torch.optim import Optimizer

from unpause.bridge.internals import strategies
from unpause.engine.parts.optimizers import kinds
from unpause.ownership import is_library
from unpause.state.attributes import Attributes
from unpause.state.branches import OPTIMIZING, OptimizerBranch
from unpause.state.in_place import InPlace
from unpause.state.kinds import is_service
from unpause.state.parts import Caveat, Plain
from unpause.state.plain import from_plain
from unpause.state.raw import is_a
from unpause.state.references import parameters_by_id
from unpause.state.walk import Table

_IN_STATE_DICT = ("state", "param_groups")


class OptimizerState:
    """It is restored after Lightning has loaded its part, into the objects that `configure_optimizers` built."""

    key = "optimizers"

    def __init__(self, trainer: Trainer, attributes: Attributes, is_same_launch: bool) -> None:
        self._trainer, self._is_same_launch = trainer, is_same_launch
        self._is_split = strategies.splits_model(trainer.strategy)
        self._own = {
            f"{name} itself": watch.target
            for name, watch in attributes.watches.items()
            if is_a(watch.target, OPTIMIZING)
        }
        self.branch = OptimizerBranch(attributes, self._may_open)
        self.follow()

    def follow(self) -> None:
        """Whenever a hook may have put in other optimizers or schedulers."""
        schedulers = [entry.scheduler for entry in self._trainer.lr_scheduler_configs]
        roots = {**_numbered("optimizer", self._trainer.optimizers), **_numbered("scheduler", schedulers), **self._own}
        self.branch.follow(
            {name: Table(one) for name, one in roots.items() if not is_service(one) and self._may_open(one)}
        )

    def capture(self, checkpoint: dict[str, Any] | None = None) -> Plain:
        """Given the checkpoint, it does not take for granted that the hooks have left the optimizers' states in it."""
        self.follow()
        stored = ["*.state", "*.param_groups"] if self._is_split else []
        weights = parameters_by_id(self._trainer.lightning_module)
        for at, (name, optimizer) in enumerate(_numbered("optimizer", self._trainer.optimizers).items()):
            if self._loads_whole(name, optimizer, weights) and (
                checkpoint is None or _is_in(checkpoint, at, optimizer)
            ):
                stored += [f"{name}.{key}" for key in _IN_STATE_DICT]
        return {"kinds": kinds(self._trainer), "stored": stored, **self.branch.apart_from(stored).capture_all()}

    def is_in(self, checkpoint: dict[str, Any]) -> bool:
        return self._is_split or all(_is_in(checkpoint, *pair) for pair in enumerate(self._trainer.optimizers))

    def restore(self, saved: Plain) -> list[Caveat]:
        self.follow()
        if saved["kinds"] != kinds(self._trainer):
            return []  # the resume says that they start anew
        return self.branch.apart_from(saved["stored"]).restore_all(saved, self._is_same_launch)

    def rewind_to(self, saved: Plain) -> None:
        self.branch.apart_from(saved["stored"]).rewind_to(saved["changed"])

    def restore_released(self, saved: Plain) -> None:
        """Release 0.1 stored only the numbers and tensors among an optimizer's own attributes."""
        optimizers, in_place = self._trainer.optimizers, InPlace(lambda _: False)
        for (index, name), value in saved.items():
            if index < len(optimizers):
                table = vars(optimizers[index])
                table[name] = in_place.fill(table.get(name), from_plain(value))

    def _may_open(self, part: object) -> bool:
        """A strategy that splits the model brings optimizers of its own, and saves them itself."""
        return not (self._is_split and is_library(type(part).__module__))

    def _loads_whole(self, name: str, optimizer: Optimizer, weights: Container[int]) -> bool:
        """A library's is trusted to, unless it wraps another. The user's may keep a state for each rank."""
        held = (watch.target for other, watch in self.branch.watches.items() if other.startswith(f"{name}."))
        if not is_library(type(optimizer).__module__) or any(is_a(one, Optimizer) for one in held):
            return False
        # Lightning's checkpoint does not say which tensors an optimizer steps, and ours does so for the model's only.
        return all(id(one) in weights for group in optimizer.param_groups for one in group["params"])


def _numbered(name: str, parts: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}.{at}" if len(parts) > 1 else name: part for at, part in enumerate(parts)}


def _is_in(checkpoint: dict[str, Any], at: int, optimizer: Optimizer) -> bool:
    """Whether the checkpoint holds the very objects that the optimizer's `state_dict` gives."""
    states = checkpoint.get("optimizer_states") or ()
    if type(optimizer).state_dict is not Optimizer.state_dict:
        return at < len(states) and bool(states[at])
    return at < len(states) and _holds_same(states[at], optimizer.state_dict())


def _holds_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, dict):
        return list(one) == list(other) and all(map(_holds_same, one.values(), other.values()))
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_holds_same, one, other))
    return type(one) is int and one == other
