"""A world model that gets its context as channels, and has no frame rate."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from unpause.recipes.orbis import model
from unpause.recipes.worldmodel.transformer import FlowTransformer


class WorldModel(model.WorldModel):
    network_class = FlowTransformer
    horizons: ClassVar[dict[str, int | None]] = {"next_frame_psnr": 1, "psnr": None}

    def flow_loss(self, windows: Tensor, rate: Tensor) -> Tensor:
        context, target = windows[:, :-1], windows[:, -1]
        time = torch.rand(len(target), device=self.device)
        noise = torch.randn_like(target)
        noisy, velocity = model.point_on_flow(target, noise, time), target - (1 - model.LEAST_NOISE) * noise
        return F.mse_loss(self.network(noisy, self.disturb(context, time), time), velocity)

    def sample(self, context: Tensor, rate: Tensor) -> Tensor:
        latents = torch.randn_like(context[:, -1])
        for step in range(self.sampling_steps):
            time = torch.full((len(latents),), 1 - step / self.sampling_steps, device=self.device)
            latents = latents + self.network(latents, context, time) / self.sampling_steps
        return latents
