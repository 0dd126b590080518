"""Three ways from noise to a place. Each runs over a level from 0 (noise) to 1 (data)."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import normalize

from unpause.recipes.geoloc.sphere import angle, dot, tangent

Field = Callable[[Tensor, Tensor], Tensor]
"""The network with its condition filled in: (N, 3) points and their (N, 1) levels to (N, 3) predictions."""


def level_at(time: Tensor) -> Tensor:
    """The sigmoid schedule, from noise at time 1 to data at time 0. It spends most of its time near the data."""
    first, last = torch.tensor([-7.0, 3.0]).sigmoid().tolist()
    return ((last - torch.sigmoid(10 * time - 7)) / (last - first)).clamp(1e-9, 1)


class Flow:
    """Flow matching in space: straight lines from Gaussian noise. The network predicts the velocity."""

    def noise(self, count: int, device: torch.device) -> Tensor:
        return torch.randn(count, 3, device=device)

    def corrupt(self, places: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """The noisy points at this level, and what the network should predict there."""
        return level * places + (1 - level) * noise, places - noise

    def advance(self, points: Tensor, prediction: Tensor, level: Tensor, next_level: Tensor) -> Tensor:
        return points + (next_level - level) * prediction

    def sample(self, field: Field, noise: Tensor, steps: int) -> Tensor:
        points = noise
        for level, next_level in pairwise(level_at(torch.linspace(1, 0, steps + 1, device=noise.device))):
            prediction = field(points, level.expand(len(points), 1))
            points = self.advance(points, prediction, level, next_level)
        return normalize(points, dim=-1)


class Diffusion(Flow):
    """Diffusion in space, sampled with DDIM. The network predicts the noise."""

    def corrupt(self, places: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        return level.sqrt() * places + (1 - level).sqrt() * noise, noise

    def advance(self, points: Tensor, prediction: Tensor, level: Tensor, next_level: Tensor) -> Tensor:
        places = ((points - (1 - level).sqrt() * prediction) / level.sqrt()).clamp(-1, 1)
        noise = (points - level.sqrt() * places) / (1 - level).sqrt()
        return self.corrupt(places, noise, next_level)[0]


class RiemannianFlow(Flow):
    """Flow matching on the sphere: great circles from uniform noise. The network predicts the velocity."""

    def noise(self, count: int, device: torch.device) -> Tensor:
        return normalize(super().noise(count, device), dim=-1)

    def corrupt(self, places: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        arc = angle(noise, places)[:, None]
        heading = normalize(tangent(places, noise), dim=-1)
        cos, sin = (level * arc).cos(), (level * arc).sin()
        return cos * noise + sin * heading, arc * (cos * heading - sin * noise)

    def advance(self, points: Tensor, prediction: Tensor, level: Tensor, next_level: Tensor) -> Tensor:
        return normalize(points + (next_level - level) * tangent(prediction, points), dim=-1)

    def log_density(self, field: Field, places: Tensor, steps: int) -> Tensor:
        """The log of the density per steradian with which `sample` draws these places.

        Each place flows back to the uniform noise, by the midpoint rule, while the flow's divergence is summed.
        """
        points = places
        log_density = places.new_full((len(places),), -math.log(4 * math.pi))
        for level, next_level in pairwise(level_at(torch.linspace(0, 1, steps + 1, device=places.device))):
            middle = (level + next_level) / 2
            halfway = self.advance(points, field(points, level.expand(len(points), 1)), level, middle)
            velocity, divergence = velocity_and_divergence(field, halfway, middle.expand(len(points), 1))
            points = normalize(points + (next_level - level) * velocity, dim=-1)
            log_density += (next_level - level) * divergence
        return log_density


@torch.enable_grad()
def velocity_and_divergence(field: Field, points: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
    """The field along the surface, and its exact divergence there: one backward pass for each tangent direction."""
    across = normalize(tangent(torch.eye(3).to(points)[points.abs().argmin(-1)], points), dim=-1)
    directions = across, torch.linalg.cross(points, across)
    points = points.detach().requires_grad_()
    velocity = tangent(field(points, level), points)
    slopes = [dot(torch.autograd.grad(velocity, points, way, retain_graph=True)[0], way) for way in directions]
    return velocity.detach(), (slopes[0] + slopes[1]).squeeze(-1)


METHODS = {"diffusion": Diffusion, "flow": Flow, "riemannian": RiemannianFlow}
