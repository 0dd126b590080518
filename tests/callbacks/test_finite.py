import math

import pytest
import torch

from unpause.callbacks.finite import non_finite


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("spoiled", [None, 0, 101, 202, 299])
def test_the_one_non_finite_tensor_among_many_is_named(spoiled, value):
    kinds = [((3,), torch.float32), ((2, 2), torch.float32), ((5,), torch.float16)]
    tensors = [torch.full(shape, 60_000.0, dtype=dtype) for shape, dtype in kinds * 100]
    if spoiled is not None:
        tensors[spoiled].view(-1)[-1] = value
    assert non_finite(list(enumerate(tensors))) == ([] if spoiled is None else [spoiled])
