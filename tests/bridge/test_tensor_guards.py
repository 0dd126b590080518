import weakref

import pytest
import torch

from unpause.bridge.internals.tensor_guards import CachedByForm


def column():
    return torch.ones(4, 1, dtype=torch.complex64)


OTHERS = {
    "shape": lambda: column()[:3],
    "rank": lambda: column()[:, 0],
    "stride": lambda: torch.ones(4, 2, dtype=torch.complex64)[:, :1],
    "stride of a single column": lambda: column().as_strided((4, 1), (1, 4)),
    "dtype": lambda: column().to(torch.complex128),
    "device": lambda: column().to("meta"),
    "layout": lambda: column().to_sparse(),
    "conjugate": lambda: column().conj(),
    "negated": lambda: torch._neg_view(column()),
    "gradient": lambda: column().requires_grad_(),
    "class": lambda: torch.nn.Parameter(column(), requires_grad=False),
}


@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
def test_any_change_of_form_is_described_anew(other):
    cached = CachedByForm(lambda tensors: object())
    first = cached([column(), column()])
    assert cached([column(), column() + 1]) is first
    changed = cached([column(), other()])
    assert changed is not first and cached([column(), column()]) is not changed


def test_another_number_of_tensors_is_described_anew():
    cached = CachedByForm(len)
    assert [cached([column() for _ in range(count)]) for count in (0, 2, 3, 1, 0)] == [0, 2, 3, 1, 0]


def test_it_keeps_no_tensor_alive():
    cached, tensor = CachedByForm(len), column()
    cached([tensor])
    watch = weakref.ref(tensor)
    del tensor
    assert watch() is None
