"""The tokenizer's networks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unpause import Refused
from unpause.recipes.orbis.quantizer import Quantized, Quantizer


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.SiLU(), nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, width, 1))

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class Autoencoder(nn.Module):
    """Two encoders, each with its own codebook, and one decoder for both."""

    def __init__(self, patch: int, channels: int, codes: int, width: int, depth: int) -> None:
        super().__init__()
        self.settings = {"patch": patch, "channels": channels, "codes": codes, "width": width, "depth": depth}
        self.patch, self.channels = patch, channels
        self.encoders = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(3, width // 2, 2 * patch, stride=patch, padding=(patch + 1) // 2, padding_mode="replicate"),
                *(Residual(width // 2) for _ in range(depth // 2)),
                nn.Conv2d(width // 2, channels, 1),
            )
            for _ in range(2)
        )
        self.quantizers = nn.ModuleList(Quantizer(codes, channels) for _ in range(2))
        self.decoder = nn.Sequential(
            nn.Conv2d(2 * channels, width, 3, padding=1, padding_mode="replicate"),
            *(Residual(width) for _ in range(depth)),
        )
        self.to_pixels = nn.Conv2d(width, 3 * patch**2, 1)

    def encode(self, pictures: Tensor) -> Tensor:
        """Both branches' unit vectors, side by side: (batch, 2 * channels, height / patch, width / patch)."""
        height, width = pictures.shape[-2:]
        if height % self.patch or width % self.patch:
            raise Refused(f"data.size is {height} by {width}. The tokenizer needs multiples of {self.patch}.")
        return torch.cat([F.normalize(encoder(pictures), dim=1) for encoder in self.encoders], dim=1)

    def quantize(self, latents: Tensor) -> Quantized:
        first, second = (quantizer(half) for quantizer, half in zip(self.quantizers, latents.chunk(2, 1), strict=True))
        return Quantized(
            torch.cat([first.latents, second.latents], dim=1),
            torch.stack([first.codes, second.codes]),
            first.commitment + second.commitment,
            first.entropy + second.entropy,
        )

    def decode(self, latents: Tensor) -> Tensor:
        return F.pixel_shuffle(self.to_pixels(self.decoder(latents)), self.patch)


def patch_discriminator(width: int) -> nn.Module:
    """Scores each small region of a picture: above zero is real."""
    return nn.Sequential(
        nn.Conv2d(3, width // 2, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width // 2, width, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, 1, 3, padding=1),
    )
