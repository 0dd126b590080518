"""A codebook of unit vectors, and how much of it is in use."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric


class Quantized(NamedTuple):
    latents: Tensor
    codes: Tensor
    commitment: Tensor
    """Draws the latents and their codes towards each other."""
    entropy: Tensor
    """Lowest when each latent is sure of its code and all codes are used alike."""


class Quantizer(nn.Module):
    def __init__(self, codes: int, channels: int) -> None:
        super().__init__()
        self.codebook = nn.Parameter(F.normalize(torch.randn(codes, channels), dim=1))

    def forward(self, latents: Tensor) -> Quantized:
        """Replaces each unit vector of (batch, channels, height, width) by the nearest code."""
        vectors = latents.movedim(1, -1)
        codebook = F.normalize(self.codebook, dim=1)
        # Between unit vectors the squared distance is 2 - 2 cos, and a softmax ignores the constant.
        closeness = vectors @ (200 * codebook.T)
        codes = closeness.argmax(-1)
        nearest = F.embedding(codes, codebook)
        commitment = F.mse_loss(vectors, nearest.detach()) + 0.25 * F.mse_loss(nearest, vectors.detach())
        straight_through = vectors + (nearest - vectors).detach()
        return Quantized(straight_through.movedim(-1, 1), codes, commitment, entropy_loss(closeness.flatten(0, -2)))


def entropy_loss(logits: Tensor) -> Tensor:
    """The mean entropy of the rows' softmaxes, less the entropy of their mean."""
    # The floor keeps exp() clear of denormal numbers, which are many times slower on a CPU.
    log_shares = logits.float().log_softmax(-1).clamp(min=-30)
    shares = log_shares.exp()
    return -(shares * log_shares).sum(-1).mean() - torch.special.entr(shares.mean(0)).sum()


class CodebookUsage(Metric):
    """Counts codes on all ranks together. A mean of each rank's own usage would be too low."""

    full_state_update = False
    counts: Tensor

    def __init__(self, branches: int, codes: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(branches, codes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, codes: Tensor) -> None:
        """Takes (branches, ...)."""
        chosen = codes.flatten(1)
        self.counts.scatter_add_(1, chosen, torch.ones_like(chosen))

    def compute(self) -> dict[str, Tensor]:
        """The share of codes ever chosen, and how many equally likely codes are as varied, averaged over branches."""
        shares = self.counts / self.counts.sum(1, keepdim=True)
        return {
            "codebook_usage": (self.counts > 0).float().mean(),
            "codebook_perplexity": torch.special.entr(shares).sum(1).exp().mean(),
        }
