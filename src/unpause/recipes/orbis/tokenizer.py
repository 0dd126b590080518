"""Stage 1: an autoencoder whose decoder reads both continuous and quantised latents."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from unpause import Refused
from unpause.optim import warmup_cosine
from unpause.recipes.clips.display import film_strips
from unpause.recipes.clips.quality import psnr
from unpause.recipes.clips.scored import Scored
from unpause.recipes.orbis.autoencoder import Autoencoder, patch_discriminator
from unpause.recipes.orbis.pca import PatchPca
from unpause.recipes.orbis.quantizer import CodebookUsage


class Tokenizer(Scored):
    """
    Args:
        patch: The side of the square of pixels that one latent stands for.
        channels, codes: The size of a latent and of the codebook, in each of the two branches.
        continuous_share: How often the decoder gets the latents unquantised.
        entropy_weight: At the first step. It falls linearly to a tenth.
        adversarial_start: The share of training that passes before the decoder heeds the discriminator.
        hybrid_start: The share that passes before it gets any quantised latents.
        commitment_weight: Of the loss that draws latents and codes together. It costs the continuous latents detail.
        squared_weight: Of each picture's root mean square error, which stands in for the paper's perceptual loss.
    """

    untrained = ("thumbnail", "pca")

    def __init__(
        self,
        patch: int = 4,
        channels: int = 8,
        codes: int = 256,
        width: int = 64,
        depth: int = 2,
        continuous_share: float = 0.5,
        entropy_weight: float = 0.01,
        adversarial_weight: float = 0.1,
        adversarial_start: float = 0.75,
        learning_rate: float = 3e-3,
        betas: Sequence[float] = (0.5, 0.9),
        hybrid_start: float = 0,
        commitment_weight: float = 1,
        squared_weight: float = 0,
    ) -> None:
        super().__init__()
        if patch < 2 or patch % 2:
            raise Refused(f"model.patch is {patch}. It must be even, such as 4, 8 or 16.")
        if len(betas) != 2:
            raise Refused(f"model.betas is {list(betas)}. Adam takes two numbers, as in 'model.betas=[0.9,0.95]'.")
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.continuous_share, self.entropy_weight = continuous_share, entropy_weight
        self.adversarial_weight, self.adversarial_start = adversarial_weight, adversarial_start
        self.learning_rate, self.betas, self.hybrid_start = learning_rate, (betas[0], betas[1]), hybrid_start
        self.commitment_weight, self.squared_weight = commitment_weight, squared_weight
        self.network = Autoencoder(patch, channels, codes, width, depth)
        self.discriminator = patch_discriminator(width // 2)
        self.usage = CodebookUsage(branches=2, codes=codes)

    def configure_optimizers(self) -> Any:
        optimizers = [
            torch.optim.Adam(part.parameters(), self.learning_rate, betas=self.betas, fused=True)
            for part in (self.network, self.discriminator)
        ]
        steps = self._total_steps()
        return optimizers, [warmup_cosine(optimizer, steps // 50, steps) for optimizer in optimizers]

    def training_step(self, batch: dict[str, Tensor], index: int) -> None:
        pictures = batch["frames"].flatten(0, 1)
        optimizers: Any = self.optimizers()
        schedules: Any = self.lr_schedulers()
        progress = schedules[0].last_epoch / self._total_steps()

        with self.toggled_optimizer(optimizers[0]):  # keeps this loss from training the discriminator
            decoded, loss = self._autoencoder_loss(pictures, progress)
        critic_loss = hinge_loss(*self.discriminator(torch.cat([pictures, decoded.detach()])).chunk(2))
        # One backward pass reaches every parameter, which is what DDP expects.
        self.manual_backward(loss + critic_loss)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        self.log_dict({"train/loss": loss, "train/discriminator_loss": critic_loss}, prog_bar=True)

    def _autoencoder_loss(self, pictures: Tensor, progress: float) -> tuple[Tensor, Tensor]:
        latents = self.network.encode(pictures)
        quantized = self.network.quantize(latents)
        is_continuous = progress < self.hybrid_start or torch.rand(()) < self.continuous_share
        decoded = self.network.decode(latents if is_continuous else quantized.latents)
        reconstruction = F.l1_loss(decoded, pictures)
        if self.squared_weight:
            errors = (decoded - pictures).flatten(1).norm(dim=1) / pictures[0].numel() ** 0.5
            reconstruction = reconstruction + self.squared_weight * errors.mean()
        loss = reconstruction + self.commitment_weight * quantized.commitment
        loss = loss + self.entropy_weight * (1 - 0.9 * progress) * quantized.entropy
        if progress >= self.adversarial_start:
            adversarial = -self.discriminator(decoded).mean()
            balance = gradient_ratio(reconstruction, adversarial, self.network.to_pixels.weight)
            loss = loss + self.adversarial_weight * balance * adversarial
        return decoded, loss

    def _total_steps(self) -> int:
        # Lightning's max_steps counts once for each of the two optimizers.
        steps = int(self.trainer.estimated_stepping_batches)
        return max(1, steps // 2 if steps == self.trainer.max_steps else steps)

    def on_validation_epoch_end(self) -> None:
        self._log_usage("val")

    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        self._log_usage("test")

    def on_test_start(self) -> None:
        batch, network = self.sample_of("train", 512), self.network
        self.pca = batch and PatchPca(batch["frames"][:, 0], network.patch, 2 * network.channels)

    def baseline_scores(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        pictures = batch["frames"].flatten(0, 1)
        return {"psnr_pca": psnr(self.pca(pictures), pictures)} if self.pca else {}

    def scores(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        pictures = batch["frames"].flatten(0, 1)
        latents = self.network.encode(pictures)
        quantized = self.network.quantize(latents)
        self.usage.update(quantized.codes)
        guesses = {
            "psnr": self.network.decode(latents),
            "psnr_quantized": self.network.decode(quantized.latents),
            "psnr_thumbnail": through_thumbnail(pictures, self.network.patch),
        }
        return {name: psnr(guess, pictures) for name, guess in guesses.items()}

    def _log_usage(self, split: str) -> None:
        # The value is the same on all ranks already; sync_dist only spares Lightning's warning.
        self.log_dict({f"{split}/{name}": value for name, value in self.usage.compute().items()}, sync_dist=True)
        self.usage.reset()

    def predict_step(self, batch: dict[str, Tensor], index: int) -> None:
        raise Refused("A tokenizer continues no video. Train recipe:worldmodel on it, and predict with that run.")

    def log_images(self, batch: dict[str, Tensor], **_: Any) -> dict[str, Tensor]:
        """Rows: the frames, then decoded from continuous latents, then from codes."""
        pictures = batch["frames"][:8, 0]
        latents = self.network.encode(pictures)
        rows = pictures, self.network.decode(latents), self.network.decode(self.network.quantize(latents).latents)
        return {"reconstructions": film_strips(*(row[None] for row in rows))}


def hinge_loss(real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    return (F.relu(1 - real_scores).mean() + F.relu(1 + fake_scores).mean()) / 2


def gradient_ratio(first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
    """The factor on the second loss that makes it pull on `weight` as hard as the first does."""
    first_pull, second_pull = (torch.autograd.grad(x, weight, retain_graph=True)[0].norm() for x in (first, second))
    return (first_pull / (second_pull + 1e-4)).clamp(max=1e4)


def through_thumbnail(pictures: Tensor, patch: int) -> Tensor:
    """The baseline: one colour for each patch, enlarged again. That is 24 bits, where two of 256 codes are 16."""
    return F.interpolate(F.avg_pool2d(pictures, patch), scale_factor=patch, mode="bicubic")
