"""What must be in place before the user's code is imported."""

import multiprocessing.spawn
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from unpause.bridge.internals.old_lightning import assign_hparams
from unpause.compat.imports import OldImports, forget_served_modules
from unpause.compat.moved import MODULES_WITH_MOVED_NAMES, NAMESPACES, restore_moved_names
from unpause.compat.notices import announce, forget_announcements
from unpause.compat.patching import patch_for_run, patch_scope
from unpause.config.schema import Config

Scripts = Mapping[str, Sequence[str]]


@contextmanager
def prepare(config: Config) -> Iterator[None]:
    """Everything here waits for something that would otherwise fail, and is undone at the end."""
    with patch_scope() as scope:
        if not any(isinstance(finder, OldImports) for finder in sys.meta_path):
            scope.callback(forget_announcements)
            scope.callback(forget_served_modules)
        scripts = _scripts(config)
        scope.callback(sys.meta_path.remove, _serve_old_imports(scripts))
        _pass_on_to_spawned_workers(scripts)
        if config.compat.hydra_runtime:
            from unpause.compat.hydra_runtime import answering_for_hydra

            scope.enter_context(answering_for_hydra())
        yield


def _scripts(config: Config) -> Scripts:
    if not config.compat.stand_ins:
        return {}
    from unpause.compat.script import names_beyond_stand_ins

    return {name: names_beyond_stand_ins(name, config) for name in config.compat.stand_ins}


def _serve_old_imports(scripts: Scripts) -> OldImports:
    finder = OldImports(scripts, _restore)
    sys.meta_path.insert(0, finder)
    for name in MODULES_WITH_MOVED_NAMES & sys.modules.keys():
        _restore(sys.modules[name])
    return finder


def _restore(module: ModuleType) -> None:
    restore_moved_names(module)
    if module.__name__ in NAMESPACES:
        for owner in module.LightningModule, module.LightningDataModule:
            patch_for_run(owner, "hparams", owner.hparams.setter(_assign_hparams))


def _assign_hparams(model: Any, hparams: Any) -> None:
    announce(f"{type(model).__name__} assigns to self.hparams, which Lightning no longer allows")
    assign_hparams(model, hparams)


class _ServeOnArrival:
    def __init__(self, scripts: Scripts) -> None:
        self._scripts = scripts

    def __reduce__(self) -> tuple[Any, ...]:
        return _serve_old_imports, (self._scripts,)


def _pass_on_to_spawned_workers(scripts: Scripts) -> None:
    """A spawned process unpickles its preparation data first, and only then the dataset that imports old names."""
    gather = multiprocessing.spawn.get_preparation_data
    patch_for_run(
        multiprocessing.spawn,
        "get_preparation_data",
        lambda name: {**gather(name), "unpause": _ServeOnArrival(scripts)},
    )
