"""A checkpoint's dictionaries, lists and other objects, copied with stand-ins in place of its ordinary tensors."""

import copy
import io
from collections import OrderedDict
from collections.abc import Collection, Container, Iterator
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

_IMMUTABLE = {str, int, float, bool, bytes, type(None), torch.dtype, torch.device, torch.Size}
_TENSORS, _DICTS = {Tensor}, {dict}


class StructureCopy:
    def __init__(self, stand_ins: Iterator[Tensor], constant: set[int], special: Container[int] = ()) -> None:
        """By their ids: the `constant` objects are not copied, and the `special` tensors are copied whole."""
        self.sources: list[Tensor] = []
        """The tensors that stand-ins have replaced, in their order."""
        self._stand_ins, self._constant, self._special = stand_ins, constant, special
        self._memo: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        kind = type(value)
        if kind in _IMMUTABLE or id(value) in self._constant:
            return value
        if kind is dict or kind is OrderedDict:
            return self._of_mapping(value)
        if kind is Tensor and id(value) not in self._special:
            self.sources.append(value)
            return next(self._stand_ins)
        if kind is list or kind is tuple:
            return kind(value if _IMMUTABLE.issuperset(map(type, value)) else map(self.of, value))
        if isinstance(value, Tensor) and not value.is_leaf:
            value = value.detach()
        try:
            return copy.deepcopy(value, self._memo)
        except RuntimeError:  # it holds a computed tensor, as a layer under spectral_norm does
            stored = io.BytesIO()
            torch.save(value, stored)
            return torch.load(io.BytesIO(stored.getvalue()), map_location="cpu", weights_only=False)

    def _of_mapping(self, value: Any) -> Any:
        items = value.values()
        kinds = set(map(type, items))
        if kinds == _TENSORS and not self._special:
            self.sources += items
            items = self._stand_ins
        elif kinds == _DICTS and self._constant.isdisjoint(map(id, items)):
            items = self._of_dicts(items)
        elif not kinds <= _IMMUTABLE:
            items = map(self.of, items)
        copied = type(value)(zip(value, items, strict=False))
        if type(value) is OrderedDict:  # a state_dict keeps its modules' versions in an attribute
            vars(copied).update(self.of(vars(value)))
        return copied

    def _of_dicts(self, dicts: Collection[dict[Any, Any]]) -> Iterator[Any]:
        """An optimizer has one for each parameter, and a state dict one for each module. Most need no call each."""
        items = list(chain.from_iterable(map(dict.values, dicts)))
        kinds = set(map(type, items))
        if kinds <= _IMMUTABLE:
            return map(dict.copy, dicts)
        if kinds == _TENSORS and not self._special:
            self.sources += items
            return map(dict, map(zip, dicts, repeat(self._stand_ins)))
        return map(self.of, dicts)
