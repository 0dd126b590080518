"""The check with which torch.compile tells that it has met such tensors before. It has no public name.

One call compares thousands of tensors, many times faster than their attributes can be read.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import guards

T = TypeVar("T")


class CachedByForm(Generic[T]):
    """Calls `describe` only if a tensor has another form than the last one in its place. It holds no tensor.

    A form is the class, layout, device, dtype, shape, strides and flags, such as `requires_grad`; not the storage.
    """

    def __init__(self, describe: Callable[[list[Tensor]], T]) -> None:
        self._describe = describe
        self._guards: Any = None
        self._count = 0

    def __call__(self, tensors: list[Tensor]) -> T:
        if self._guards is None or len(tensors) != self._count or not self._guards.check(*tensors):
            self._description, self._count, self._guards = self._describe(tensors), len(tensors), None
            if all(map(_can_be_guarded, tensors)):
                self._guards = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return self._description


def _can_be_guarded(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
