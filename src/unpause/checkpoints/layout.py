"""What a snapshot must know of its tensors to make stand-ins: their forms, and the storages that they share."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from unpause.bridge.internals.tensor_guards import CachedByForm

_GROUP = 256
_FLOATS = {torch.float64, torch.float32, torch.float16, torch.bfloat16}


@dataclass(frozen=True, eq=False)
class Form:
    """Tensors of one form share one object, so that forms are compared by identity."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    device: torch.device
    is_on_cpu: bool
    float_bytes: int | None
    """Of contiguous floats on the CPU. If that is all of its storage, a tensor is copied with no view of its bytes."""


class TensorLayout(NamedTuple):
    """Each list has an entry for every tensor. Lists are read and compared much faster than tensors one by one."""

    firsts: list[int]
    """The position of the first tensor with the same storage. Tied weights stay tied, and are written once."""
    storage_bytes: list[int]
    offsets: list[Any]
    forms: list[Form]


class FormReader:
    """Forms are slow to read, and few change between saves. It reads again only the groups in which one has."""

    def __init__(self) -> None:
        self._groups = defaultdict[int, Any](lambda: CachedByForm(lambda tensors: list(map(_form_of, tensors))))

    def read(self, tensors: list[Tensor]) -> list[Any]:
        """None for a tensor whose storage does not hold its values as they are."""
        forms = []
        for at in range(0, len(tensors), _GROUP):
            forms += self._groups[at](tensors[at : at + _GROUP])
        return forms


def layout_of(tensors: list[Tensor], forms: list[Form]) -> tuple[TensorLayout, list[int]]:
    """With the address of each one's storage."""
    addresses, sizes, offsets = (list[Any]() for _ in range(3))
    for at in range(0, len(tensors), _GROUP):  # a group stays in the processor's cache from one pass to the next
        storages = list(map(Tensor.untyped_storage, group := tensors[at : at + _GROUP]))
        addresses += map(UntypedStorage.data_ptr, storages)
        sizes += map(UntypedStorage.nbytes, storages)
        offsets += map(Tensor.storage_offset, group)
    firsts = list(range(len(tensors)))
    if len(set(addresses)) < len(addresses):
        found: dict[Any, int] = {}
        firsts = list(map(found.setdefault, zip((one.device for one in forms), addresses, sizes, strict=True), firsts))
    return TensorLayout(firsts, sizes, offsets, forms), addresses


def _form_of(tensor: Tensor) -> Form | None:
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        return None
    if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return None
    is_floats = tensor.is_cpu and tensor.dtype in _FLOATS and tensor.is_contiguous()
    fields = tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.is_cpu
    return _shared_form(*fields, tensor.nbytes if is_floats else None)


_shared_form = functools.lru_cache(maxsize=4096)(Form)
