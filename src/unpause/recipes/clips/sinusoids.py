import math

import torch
from torch import Tensor


def sinusoids(values: Tensor, features: int, fastest: float) -> Tensor:
    """Spreads each number over a new last axis of sines and cosines, from `fastest` radians a unit to 1/100 of it."""
    rates = fastest * torch.exp(torch.linspace(0, -math.log(100), features // 2, device=values.device))
    angles = values[..., None].float() * rates
    return torch.cat([angles.sin(), angles.cos()], dim=-1)
