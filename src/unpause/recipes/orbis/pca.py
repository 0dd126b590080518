"""The best linear code for patches, which is the tokenizer's baseline."""

import torch
from torch import Tensor
from torch.nn import functional as F


class PatchPca:
    """Keeps `numbers` for each patch: its leading principal components among the patches of the given pictures."""

    def __init__(self, pictures: Tensor, patch: int, numbers: int) -> None:
        self.patch = patch
        patches = self._patches(pictures).flatten(0, 2)
        self.mean = patches.mean(0)
        self.components = torch.linalg.eigh(patches.T.cov()).eigenvectors[:, -numbers:]

    def __call__(self, pictures: Tensor) -> Tensor:
        kept = (self._patches(pictures) - self.mean) @ self.components @ self.components.T + self.mean
        return F.pixel_shuffle(kept.movedim(-1, 1), self.patch)

    def _patches(self, pictures: Tensor) -> Tensor:
        return F.pixel_unshuffle(pictures, self.patch).movedim(1, -1).double()
