"""A StatePart for what code attaches to torch's and Lightning's objects: hooks, and attributes of its own."""

from typing import Any

from pytorch_lightning import Trainer

from unpause.bridge.internals import fields, strategies
from unpause.state.attributes import Attributes
from unpause.state.branches import Branch
from unpause.state.kinds import is_users_hook
from unpause.state.parts import Caveat, Plain
from unpause.state.references import modules_of, parameters_by_id
from unpause.state.walk import Table
from unpause.terminal import name_some


class Attached:
    """The attributes of parameters and of the Trainer, and the state in hooks and in what start hooks have made."""

    key = "attached"

    def __init__(self, trainer: Trainer, attributes: Attributes, is_same_launch: bool) -> None:
        self._trainer, self._is_same_launch = trainer, is_same_launch
        self._attributes, self._is_excluded = attributes, attributes.is_excluded
        self._hookmade: dict[str, object] = {}
        self.branch = Branch(attributes)
        self._marked: dict[str, Any] = {}
        """The parameters that have attributes, or have had."""
        self._hook_counts: dict[str, int] = {}
        self.follow(is_baseline=True)

    def take_over_hookmade(self) -> None:
        """What a start hook has made, every launch makes. If it cannot be saved whole, what changes in it still can."""
        self._hookmade |= self._attributes.rebase_unsaveable()
        self.follow()

    def follow(self, wanted: Plain = (), is_baseline: bool = False) -> None:
        """Whenever hooks may have been added. `wanted` names parameters that are about to get attributes."""
        trainer, model = self._trainer, self._trainer.lightning_module
        # A strategy that splits the model keeps its own books on the parameters.
        skips_parameters = strategies.splits_model(trainer.strategy) or (
            not (wanted or self._marked) and fields.are_bare(parameters_by_id(model).values())
        )
        marked: dict[int, tuple[str, Any]] = {}
        hooks, self._hook_counts = {}, {}
        for path, module in modules_of(model):
            if some := fields.hooks_on_module(module):
                hooks[path] = some
            for key, one in () if skips_parameters else fields.module_tables(module)[1].items():
                if one is not None:
                    name = f"{path}.{key}"
                    if one.__dict__ or name in wanted or name in self._marked:
                        marked.setdefault(id(one), (name, one))
                    if some := fields.hooks_on_parameter(one):
                        hooks[name] = self._counted(name, some)
        for at, optimizer in enumerate(trainer.optimizers):
            hooks[f"optimizer.{at}"] = self._counted(f"optimizer.{at}", fields.hooks_on_optimizer(optimizer))
        self._marked = dict(marked.values())
        late = {name: one for name, one in self._marked.items() if not (is_baseline or self.branch.follows(name, one))}
        roots: dict[str, object] = {"trainer": Table(trainer), **self._hookmade}
        roots |= {name: Table(one) for name, one in self._marked.items() if name not in late}
        for name, some in hooks.items():
            roots |= {f"{name}.<hooks>.{at}": hook for at, hook in enumerate(filter(is_users_hook, some))}
        self.branch.follow(roots)
        for name, parameter in late.items():
            self.branch.watch_as_new(name, parameter)

    def _counted(self, name: str, hooks: list[Any]) -> list[Any]:
        """A module's hooks are counted among its plain attributes."""
        if count := sum(map(is_users_hook, hooks)):
            self._hook_counts[f"{name}.<hooks>"] = count
        return hooks

    def capture(self) -> Plain:
        self.follow()
        return {**self.branch.capture_all(), "hook_counts": self._hook_counts}

    def restore(self, saved: Plain) -> list[Caveat]:
        self.follow(saved["changed"])
        now, then = self._hook_counts, saved["hook_counts"]
        lost = [name for name in {**then, **now} if now.get(name) != then.get(name) and not self._is_excluded(name)]
        caveats = [f"{name_some(lost)} could not be restored: no start hook adds or removes them again"] if lost else []
        return caveats + self.branch.restore_all(saved, self._is_same_launch)
