"""Names by which a saved value refers to objects outside itself, so that what was shared stays shared."""

import ast
from collections.abc import Iterator
from typing import Any

import torch

from unpause.bridge.internals.fields import module_tables
from unpause.state.parts import NotPlain
from unpause.state.plain import is_mutable

_VIEW = " viewed as "


class References:
    """It knows the watched objects, the model's tensors, views of either, and the parts of earlier entries."""

    def __init__(self, model: object) -> None:
        self._model = model
        self.watched: dict[int, str] = {}
        self._objects: dict[str, object] = {}
        self.begin()

    def add(self, name: str, value: object) -> str:
        while name in self._objects:
            name += "'"
        self.watched[id(value)], self._objects[name] = name, value
        return name

    def remove(self, name: str) -> None:
        del self.watched[id(self._objects.pop(name))]

    def begin(self) -> None:
        """Starts one capture or restore. The model may have other tensors than in the last."""
        self._others: dict[str, Any] = {}
        self._other_names: dict[int, str] = {}
        self._storages: dict[tuple[int, torch.dtype], str] | None = None
        self.unnamed: list[object] = []
        """The mutable objects that `name_of` had no name for."""

    def name_parts(self, entry: str) -> None:
        for number, part in enumerate(self.unnamed):
            self._know(f"{entry} part {number}", part)

    def name_of(self, value: Any) -> str | None:
        storages = self._known_storages() if isinstance(value, torch.Tensor) else {}
        name = self.watched.get(id(value)) or self._other_names.get(id(value))
        if name is None and _has_storage(value) and (base := storages.get(_storage(value))):
            name = f"{base}{_VIEW}{tuple(value.shape), value.stride(), value.storage_offset(), value.requires_grad}"
        if name is None and is_mutable(value):
            self.unnamed.append(value)
        return name

    def named(self, name: str) -> Any:
        base, _, layout = name.partition(_VIEW)
        if base not in self._objects:
            self._known_storages()
        found: Any = self._objects.get(base, self._others.get(base))
        if found is None:
            raise NotPlain(f"it refers to {base}, which no longer exists")
        if not layout:
            return found
        *place, has_gradient = ast.literal_eval(layout)
        return (found if has_gradient else found.detach()).as_strided(*place)

    def _know(self, name: str, value: object) -> None:
        self._others[name] = value
        self._other_names.setdefault(id(value), name)

    def _known_storages(self) -> dict[tuple[int, torch.dtype], str]:
        """Found only when a tensor asks for it: a large model has thousands."""
        if self._storages is None:
            trained = dict(self._model_tensors())
            for name, tensor in trained.items():
                self._know(name, tensor)
            known = (*self._objects.items(), *trained.items())
            self._storages = {_storage(one): name for name, one in known if _has_storage(one)}
        return self._storages

    def _model_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        pending, seen = [("model", self._model)] if isinstance(self._model, torch.nn.Module) else [], set()
        for name, module in pending:
            submodules, parameters, buffers = module_tables(module)
            for key, tensor in (*parameters.items(), *buffers.items()):
                if tensor is not None:
                    yield f"tensor {name}.{key}", tensor
            for key, submodule in submodules.items():
                if submodule is not None and id(submodule) not in seen:
                    seen.add(id(submodule))
                    pending.append((f"{name}.{key}", submodule))


def _has_storage(value: Any) -> bool:
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and value.layout == torch.strided and not value.is_nested and value.data_ptr() != 0


def _storage(tensor: Any) -> tuple[int, torch.dtype]:
    return tensor.untyped_storage().data_ptr(), tensor.dtype
