"""Video diffusion with a velocity field in its U-Net, and one action for a whole clip."""

from typing import Any

from torch import Tensor

from unpause.recipes.video.unet import VideoUNet
from unpause.recipes.vista import model
from unpause.recipes.vista.unet import Condition


class VideoDiffusion(model.VideoDiffusion):
    """`moved_weight` is that of a loss on the moved frame alone."""

    network_class, scale = VideoUNet, 4

    def __init__(self, moved_weight: float = 0, **settings: Any) -> None:
        super().__init__(**settings)
        self.moved_weight = moved_weight

    def forward(self, noisy: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        return self.network(noisy, sigma, condition).clip

    def loss(self, example: model.Example) -> Tensor:
        predicted, moved = self.network(example.noisy, example.sigma, example.condition)
        loss = self.denoising_loss(predicted, example)
        if self.moved_weight:
            loss = loss + self.moved_weight * ((moved - example.clips).abs() * ~example.clean).mean()
        return loss
