"""One changed attribute as an entry of a checkpoint, and back.

An entry is ("value", plain), ("alias", name of an earlier entry), ("removed",), ("kept",) for what needs no saving,
("state", class, plain) for what is loaded into the object in place, ("function", name), or ("unsaved", why).
"""

import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from unpause.bridge.internals.fields import HYPERPARAMETERS, bookkeeping_fields, kept_by_trainer, module_tables
from unpause.state.kinds import CONSTANTS, fields_of, has_optimizer_state, is_library, is_service
from unpause.state.parts import Plain
from unpause.state.plain import NotPlain, from_plain, same, to_plain
from unpause.state.walk import walk
from unpause.state.watches import REMOVED, WHOLE, Fields, Watch, Whole

_TRAINED = "tensor of the model:"
# What an unusual class, or one that was edited since the save, raises. It costs a caveat and not the run.
_MISFITS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def entry_name(holder: str, key: str) -> str:
    return holder if key == WHOLE else f"{holder}.{'hparams' if key == HYPERPARAMETERS else key}"


class Entries:
    def __init__(self, roots: Mapping[str, Any], limit_bytes: int) -> None:
        self._roots, self._limit_bytes = roots, limit_bytes
        self.names: dict[int, str] = {}
        self._objects: dict[str, object] = {}
        self.begin()

    def add(self, name: str, value: object) -> str:
        """Gives the object a name by which entries refer to it."""
        while name in self._objects:
            name += "'"
        self.names[id(value)], self._objects[name] = name, value
        return name

    def remove(self, name: str) -> None:
        del self.names[id(self._objects.pop(name))]

    def begin(self) -> None:
        """Starts one capture or restore."""
        self._written: dict[int, str] = {}
        self._read: dict[str, object] = {}
        self._reused: set[int] = set()
        self._tensor_names: dict[int, str] | None = None
        self._stored_by_owners: set[int] | None = None

    def write(self, holder: str, key: str, watch: Watch) -> Plain:
        if self.is_kept(watch, key):
            return ("kept",)
        value = None
        try:
            value = watch.get(key)
            if isinstance(watch, Fields) and type(value) not in CONSTANTS and value is not REMOVED:
                if id(value) in self._written:
                    return "alias", self._written[id(value)]
                entry = self._entry(value)
                if entry[0] == "value":
                    self._written[id(value)] = entry_name(holder, key)
                return entry
            return self._entry(value)
        except (NotPlain, *_MISFITS) as reason:
            return ("kept",) if self._is_stored_by_owner(value) else ("unsaved", str(reason))

    def read(self, label: str, key: str, watch: Watch | None, entry: Plain) -> str | None:
        """Returns what went wrong, worded to follow the attribute's name."""
        tag = entry[0]
        if tag == "kept":
            return None
        if tag == "unsaved":
            return f"could not be saved: {entry[1]}"
        if watch is None:
            return "no longer exists"
        try:
            self._put(label, key, watch, entry)
        except (NotPlain, *_MISFITS) as reason:
            return f"could not be restored: {reason}"
        return None

    def reset(self, watch: Watch, key: str, keep_unsaveable: bool) -> str | None:
        if self.is_kept(watch, key):
            return None
        try:
            if not keep_unsaveable or self._entry(watch.get(key))[0] in ("value", "removed"):
                watch.reset(key)
        except NotPlain as reason:
            return None if keep_unsaveable else f"could not be restored: {reason}"
        return None

    def is_kept(self, watch: Watch, key: str) -> bool:
        """Whether the value holds no state, or Lightning saves it."""
        if isinstance(watch, Whole):
            return False
        value = watch.get(key) if isinstance(watch, Fields) else watch.target
        if type(value) in CONSTANTS or isinstance(value, torch.Tensor):
            return False
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        return len(items) > 0 and all(map(self._needs_no_saving, items))

    def _needs_no_saving(self, value: object) -> bool:
        if type(value) in CONSTANTS or isinstance(value, torch.Tensor):
            return False
        return is_service(value) or any(value is kept for kept in kept_by_trainer(self._roots.get("model")))

    def _entry(self, value: Any) -> Plain:
        if value is REMOVED:
            return ("removed",)
        if id(value) not in self.names and (has_optimizer_state(value) or isinstance(value, torch.nn.Module)):
            return "state", type(value).__name__, self._plain(_state_of(value))
        try:
            return "value", self._plain(value)
        except NotPlain:
            if isinstance(value, types.MethodType) and value.__self__ is self._roots.get("model"):
                value = value.__func__
            if not isinstance(value, types.FunctionType):
                raise
            # A library's wrapper has no state of its own. The user's function may have some, in its closure.
            cells = {} if is_library(value.__globals__.get("__name__", "")) else fields_of(value)
            return "function", value.__qualname__, value.__code__.co_code.hex(), self._plain(cells)

    def _put(self, label: str, key: str, watch: Watch, entry: Plain) -> None:
        tag, current = entry[0], watch.get(key)
        if tag == "removed":
            watch.put(key, REMOVED)
        elif tag == "alias":
            watch.put(key, self._named(entry[1], self._read))
        elif self._is_in_place(current, entry):  # others may hold what a hook has built again
            self._read[label] = current
        elif tag == "value":
            self._read[label] = from_plain(entry[1], self._object_named)
            watch.put(key, self._read[label])
        elif tag == "state" and type(current).__name__ == entry[1] and id(current) not in self.names:
            _load_state(current, from_plain(entry[2], self._object_named))
        else:
            raise NotPlain("no start hook builds it again")

    def _is_in_place(self, current: object, entry: Plain) -> bool:
        if id(current) in self._reused:
            return False
        try:
            is_same = same(self._entry(current), entry)
        except NotPlain:
            return False
        if is_same and isinstance(current, torch.Tensor | list | dict | set):
            self._reused.add(id(current))
        return is_same

    def _plain(self, value: object) -> Plain:
        return to_plain(value, self._limit_bytes, self._name_of)

    def _name_of(self, value: object) -> str | None:
        if (name := self.names.get(id(value))) is not None or not isinstance(value, torch.Tensor):
            return name
        if self._tensor_names is None:
            self._tensor_names = {id(tensor): name for name, tensor in self._model_tensors()}
        return self._tensor_names.get(id(value))

    def _object_named(self, name: str) -> object:
        return self._named(name, dict(self._model_tensors()) if name.startswith(_TRAINED) else self._objects)

    @staticmethod
    def _named(name: str, objects: Mapping[str, object]) -> object:
        if name not in objects:
            raise NotPlain(f"it refers to {name.removeprefix(_TRAINED)}, which no longer exists")
        return objects[name]

    def _model_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        model = self._roots.get("model")
        pending, seen = [(f"{_TRAINED}model", model)] if isinstance(model, torch.nn.Module) else [], set()
        for name, module in pending:
            submodules, parameters, buffers = module_tables(module)
            for key, tensor in (*parameters.items(), *buffers.items()):
                yield f"{name}.{key}", tensor
            for key, submodule in submodules.items():
                if submodule is not None and id(submodule) not in seen:
                    seen.add(id(submodule))
                    pending.append((f"{name}.{key}", submodule))

    def _is_stored_by_owner(self, value: object) -> bool:
        """Whether its tensors are all in the `state_dict` of a callback or the datamodule, which Lightning saves."""
        wanted = _storages(value)
        if wanted and self._stored_by_owners is None:
            owners = [root for root in self._roots.values() if not isinstance(root, torch.nn.Module)]
            self._stored_by_owners = _storages([owner.state_dict() for owner in owners if hasattr(owner, "state_dict")])
        return bool(wanted) and wanted <= (self._stored_by_owners or set())


def _storages(value: object) -> set[int]:
    tensors = (found.value for found in walk({"": value}) if type(found.value) in (torch.Tensor, torch.nn.Parameter))
    return {tensor.data_ptr() for tensor in tensors if tensor.layout == torch.strided}


def _state_of(value: Any) -> object:
    """A module's whole state includes its plain attributes: a metric keeps its sums there."""
    if not isinstance(value, torch.nn.Module):
        return value.state_dict()
    return {
        name: {
            "training": module.training,
            "tensors": {key: tensor for table in module_tables(module)[1:] for key, tensor in table.items()},
            "fields": {
                key: field
                for key, field in vars(module).items()
                if key not in bookkeeping_fields(module) and not callable(field) and not is_service(field)
            },
        }
        for name, module in value.named_modules()
    }


def _load_state(target: Any, state: Any) -> None:
    if not isinstance(target, torch.nn.Module):
        target.load_state_dict(state)
        return
    modules = dict(target.named_modules())
    if modules.keys() != state.keys():
        raise NotPlain("its submodules have changed")
    for name, module in modules.items():
        module.training = state[name]["training"]
        vars(module).update(state[name]["fields"])
        for key, tensor in state[name]["tensors"].items():
            if tensor is not None and getattr(module, key, None) is not tensor:
                getattr(module, key).data = tensor.data
