"""The thin-plate spline: the least bent map that takes a grid of control points to given places."""

from functools import cache

import torch
from torch import Tensor


def lattice(height: int, width: int) -> Tensor:
    """(height * width, 2) points (x, y) that span -1 to 1, row by row."""
    rows, columns = (torch.linspace(-1, 1, side, dtype=torch.float64) for side in (height, width))
    return torch.cartesian_prod(rows, columns).flip(1)


@cache
@torch.inference_mode(False)  # a matrix first made during validation must serve training too
def spline_matrix(points: int, height: int, width: int, device: torch.device) -> Tensor:
    """The spline is linear in where the control points go, so one matrix takes those places to every pixel's."""
    controls = lattice(points, points)

    def basis(places: Tensor) -> Tensor:
        squared = (places[:, None] - controls).square().sum(-1)
        return torch.cat([torch.xlogy(squared, squared), torch.ones_like(places[:, :1]), places], dim=1)

    at_controls = basis(controls)
    # The last three rows keep anything affine out of the bending terms.
    system = torch.cat([at_controls, torch.cat([at_controls[:, -3:].T, controls.new_zeros(3, 3)], dim=1)])
    return torch.linalg.solve(system, basis(lattice(height, width)), left=False)[:, :-3].float().to(device)


def spline_grid(offsets: Tensor, height: int, width: int) -> Tensor:
    """From the control points' offsets (batch, points, points, 2) to a grid for `grid_sample(align_corners=True)`."""
    points = offsets.shape[1]
    places = lattice(points, points).float().to(offsets.device) + offsets.flatten(1, 2)
    with torch.autocast(offsets.device.type, enabled=False):  # half precision cannot address a pixel
        return (spline_matrix(points, height, width, offsets.device) @ places).unflatten(1, (height, width))
