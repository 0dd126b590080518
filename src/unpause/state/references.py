"""Names by which a saved value refers to objects outside itself, so that what was shared stays shared."""

import ast
from collections.abc import Iterator
from typing import Any

import torch

from unpause.bridge.internals.fields import module_tables
from unpause.bridge.internals.members import kept_with_listing, walk_modules
from unpause.state.kinds import has_values, is_mutable
from unpause.state.parts import NotPlain
from unpause.state.raw import is_a

_VIEW = " viewed as "
TENSOR = "tensor "


class References:
    """It knows the watched objects, the model's tensors, views of either, and the parts of earlier entries.

    It also knows the objects that `trunk` watches, and prefers their names there.
    """

    def __init__(self, model: object, trunk: "References | None" = None, knows_trunks_parts: bool = False) -> None:
        """The parts are those of the trunk's last capture or restore, which must then come just before this one's."""
        self._parts_from = trunk if knows_trunks_parts else None
        self._model = model
        self.watched: dict[int, str] = {}
        self._objects: dict[str, object] = {}
        self._former: dict[str, object] = {}
        self._owners = [self] if trunk is None else [trunk, self]
        self.begin()

    def __contains__(self, identity: object) -> bool:
        return any(identity in owner.watched for owner in self._owners)

    def add(self, name: str, value: object) -> str:
        while any(name in owner._objects for owner in self._owners):
            name += "'"
        self.watched[id(value)], self._objects[name] = name, value
        return name

    def remove(self, name: str) -> None:
        del self.watched[id(self._objects.pop(name))]

    def remember_parameters(self) -> None:
        """An optimizer goes on holding one that the model has replaced or dropped."""
        parameters = (pair for pair in tensors_of(self._model) if is_a(pair[1], torch.nn.Parameter))
        self._former = {f"former {name}": one for name, one in parameters}

    def modules(self) -> Iterator[object]:
        return (one for owner in self._owners for one in owner._objects.values() if is_a(one, torch.nn.Module))

    def begin(self) -> None:
        """Starts one capture or restore. The model may have other tensors than in the last."""
        self._parts: dict[str, Any] = {}
        self._others: dict[str, Any] = {}
        self._other_names: dict[int, str] = {}
        for name, part in self._parts_from._parts.items() if self._parts_from else ():
            self._know(name, part)
        self._storages: dict[tuple[int, torch.dtype | None], str] | None = None
        self.unnamed: list[object] = []
        """The mutable objects that `name_of` had no name for."""

    def name_parts(self, entry: str) -> None:
        for number, part in enumerate(self.unnamed):
            self._parts[name := f"{entry} part {number}"] = part
            self._know(name, part)

    def name_of(self, value: Any) -> str | None:
        name = self.look_up(value)
        if name is None and is_mutable(value):
            self.unnamed.append(value)
        return name

    def look_up(self, value: Any) -> str | None:
        storages = self._known_storages() if is_a(value, torch.Tensor) else {}
        for owner in self._owners:
            if name := owner.watched.get(id(value)):
                return name
        if (name := self._other_names.get(id(value))) or not _has_storage(value):
            return name
        layout = tuple(value.shape), value.stride(), value.storage_offset(), value.requires_grad
        if base := storages.get((_address(value), value.dtype)):
            return f"{base}{_VIEW}{layout}"
        base = storages.get((_address(value), None))
        return base and f"{base}{_VIEW}{(*layout, str(value.dtype).removeprefix('torch.'))}"

    def is_in_model(self, value: object) -> bool:
        """Whether it shows the memory of a parameter or a buffer, and so comes back with that."""
        base = self._known_storages().get((_address(value), None), "") if _has_storage(value) else ""
        return base.startswith(TENSOR) and value.nbytes <= self._others[base].nbytes  # type: ignore[attr-defined]

    def named(self, name: str) -> Any:
        base, _, layout = name.partition(_VIEW)
        found: Any = next((owner._objects[base] for owner in self._owners if base in owner._objects), None)
        if found is None:
            self._known_storages()
            found = self._others.get(base)
        if found is None:
            raise NotPlain(f"it refers to {base}, which no longer exists")
        if not layout:
            return found
        shape, strides, offset, has_gradient, *dtype = ast.literal_eval(layout)
        if dtype:
            view = torch.empty(0, dtype=getattr(torch, dtype[0]), device=found.device)
            return view.set_(found.untyped_storage(), offset, shape, strides)
        return (found if has_gradient else found.detach()).as_strided(shape, strides, offset)

    def trunk_name_of(self, value: object) -> str | None:
        return self._owners[0].watched.get(id(value))

    def know(self, name: str, value: object) -> None:
        """Until the next `begin`, in place of any tensor of the model that has this name."""
        self._known_storages()
        self._know(name, value)

    def _know(self, name: str, value: object) -> None:
        self._others[name] = value
        self._other_names.setdefault(id(value), name)

    def _known_storages(self) -> dict[tuple[int, torch.dtype | None], str]:
        """Found only when a tensor asks for it: a large model has thousands."""
        if self._storages is None:
            trained = {f"{TENSOR}{name}": tensor for name, tensor in tensors_of(self._model)}
            for name, tensor in (trained | self._former).items():
                self._know(name, tensor)
            known = [*(pair for owner in self._owners for pair in owner._objects.items()), *trained.items()]
            stored: list[Any] = [(name, _address(one), one) for name, one in known if _has_storage(one)]
            self._storages = {(at, kind): name for name, at, one in stored for kind in (one.dtype, None)}
        return self._storages


modules_of = kept_with_listing(walk_modules)


@kept_with_listing
def parameters_by_id(model: object) -> dict[int, torch.Tensor]:
    tables = (module_tables(module)[1] for _, module in modules_of(model))
    return {id(one): one for table in tables for one in table.values() if one is not None}


def tensors_of(model: object) -> Iterator[tuple[str, torch.Tensor]]:
    """Its parameters and buffers."""
    for name, module in modules_of(model):
        for table in module_tables(module)[1:]:
            for key, tensor in table.items():
                if tensor is not None:
                    yield f"{name}.{key}", tensor


def _has_storage(value: Any) -> bool:
    return is_a(value, torch.Tensor) and has_values(value) and value.data_ptr() != 0


def _address(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr()
