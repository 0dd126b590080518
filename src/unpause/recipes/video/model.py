"""Video diffusion with a velocity field in its U-Net, and one action for a whole clip."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from unpause import Refused
from unpause.recipes.video.unet import VideoUNet
from unpause.recipes.vista import model
from unpause.recipes.vista.unet import Condition


class VideoDiffusion(model.VideoDiffusion):
    """`moved_weight` is that of a loss on the moved frame alone."""

    network_class, scale = VideoUNet, 4

    def __init__(
        self,
        widths: Sequence[int] = (24, 48),
        given_frames: int = 0,
        dynamics_weight: float = 0,
        structure_weight: float = 0,
        moved_weight: float = 0,
        lora_rank: int = 0,
        action_size: int = 0,
        condition_dropout: float = 0.15,
        guidance: float = 1,
        sampling_steps: int = 8,
        learning_rate: float = 3e-3,
        spatial_rate: float = 1,
    ) -> None:
        super().__init__(
            widths=widths,
            given_frames=given_frames,
            dynamics_weight=dynamics_weight,
            structure_weight=structure_weight,
            lora_rank=lora_rank,
            action_size=action_size,
            condition_dropout=condition_dropout,
            guidance=guidance,
            sampling_steps=sampling_steps,
            learning_rate=learning_rate,
            spatial_rate=spatial_rate,
        )
        self.moved_weight = moved_weight
        if action_size:  # a second frame would give the steady motion away
            self.seen = 1

    def rewards(self, clips: Tensor, action: Tensor) -> dict[str, Tensor]:
        return {}  # their random numbers would change the scores of the next batches

    def predict_step(self, batch: dict[str, Tensor], index: int) -> dict[str, Any]:
        if (batch["action"][:, 1:] != batch["action"][:, -1:]).any():
            raise Refused("This run's model follows one action throughout. Give data.action a single row.")
        return super().predict_step(batch, index)

    def forward(self, noisy: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        return self.network(noisy, sigma, condition).clip

    def loss(self, example: model.Example) -> Tensor:
        predicted, moved = self.network(example.noisy, example.sigma, example.condition)
        loss = self.denoising_loss(predicted, example)
        if self.moved_weight:
            loss = loss + self.moved_weight * ((moved - example.clips).abs() * ~example.clean).mean()
        return loss
