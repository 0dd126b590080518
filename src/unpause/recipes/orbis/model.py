"""Stage 2: flow matching from noise to the next frame's latents."""

from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from unpause import Refused
from unpause.optim import parameter_groups, warmup_cosine
from unpause.recipes.clips.baselines import Extrapolation
from unpause.recipes.clips.display import film_strips, videos
from unpause.recipes.clips.quality import psnr
from unpause.recipes.clips.scenes import RATE
from unpause.recipes.clips.starts import write_continuation
from unpause.recipes.later_stage import LaterStage
from unpause.recipes.orbis.autoencoder import Autoencoder
from unpause.recipes.orbis.transformer import WorldTransformer

LEAST_NOISE = 1e-5
TIME_SHIFT = 8  # of the flow's times towards the noise, where the motion is decided


class WorldModel(LaterStage):
    """
    Args:
        tokenizer: A run of recipe:tokenizer.
        channels: The tokenizer's `channels`.
        context: How many frames the model sees. It is scored on rolling out the rest of each held-out clip.
        context_dropout: How often it trains without them.
        context_noise: Added to half of the contexts, so that rollouts survive their own errors.
    """

    recipe, earlier_recipe, earlier_class = "worldmodel", "tokenizer", Autoencoder
    untrained = ("copy_last", "blur", "shift", "flow")
    network_class: ClassVar[type[nn.Module]] = WorldTransformer
    horizons: ClassVar[dict[str, int | None]] = {"next_frame_psnr": 1, "psnr": 3, "rollout_psnr": None}
    """How many of the new frames each score covers."""

    def __init__(
        self,
        tokenizer: str | None = None,
        channels: int = 8,
        context: int = 3,
        width: int = 64,
        depth: int = 3,
        heads: int = 2,
        context_dropout: float = 0.1,
        context_noise: float = 0.1,
        sampling_steps: int = 8,
        learning_rate: float = 3e-3,
    ) -> None:
        super().__init__(tokenizer)
        if min(context, sampling_steps) < 1:
            raise Refused("model.context and model.sampling_steps must each be at least 1.")
        self.save_hyperparameters()
        self.channels, self.context, self.sampling_steps = channels, context, sampling_steps
        self.context_dropout, self.context_noise, self.learning_rate = context_dropout, context_noise, learning_rate
        self.network = self.network_class(2 * channels, context, width, depth, heads)

    def configure_optimizers(self) -> Any:
        self.require_earlier()
        if self.earlier.channels != self.channels:
            raise Refused(f"The tokenizer's latents have another size. Add model.channels={self.earlier.channels}.")
        groups = parameter_groups(self.network, lr=self.learning_rate, weight_decay=0.01)
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), foreach=True)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = warmup_cosine(optimizer, steps // 20, steps, floor=0.1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def encode(self, clips: Tensor) -> Tensor:
        """Unit vectors, scaled so that their entries have a mean square of 1, as the noise has."""
        return self.earlier.encode(clips.flatten(0, 1)).unflatten(0, clips.shape[:2]) * self.channels**0.5

    def decode(self, latents: Tensor) -> Tensor:
        return self.earlier.decode(latents.flatten(0, 1) / self.channels**0.5).unflatten(0, latents.shape[:2])

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        latents = self.encode(self.frames_of(batch))
        windows = latents.unfold(1, self.context + 1, 1).movedim(-1, 2)
        loss = self.flow_loss(windows.flatten(0, 1), rate_of(batch).repeat_interleave(windows.shape[1]))
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def flow_loss(self, windows: Tensor, rate: Tensor) -> Tensor:
        """`windows` is (count, context + 1, ...): every run of so many frames in each clip."""
        context, target = windows[:, :-1], windows[:, 1:]
        time = shifted(torch.rand(target.shape[:2], device=self.device))
        noisy = point_on_flow(target, torch.randn_like(target), time)
        error = self.network(noisy, self.disturb(context, time[:, -1]), time, rate) - target
        # One frame shows no motion, so what follows the first is left out.
        return error[:, min(1, self.context - 1) :].square().mean()

    def disturb(self, context: Tensor, time: Tensor) -> Tensor:
        kept = torch.rand_like(time) >= self.context_dropout
        noised = (torch.rand_like(time) < 0.5) & (time >= 0.1)
        noise = self.context_noise * torch.randn_like(context)
        return (context + noise * noised.view(-1, 1, 1, 1, 1)) * kept.view(-1, 1, 1, 1, 1)

    @torch.no_grad()
    def rollout(self, given: Tensor, frames: int, rate: Tensor) -> Tensor:
        """The frames that follow the given ones. Each is sampled, then joins the context for the next."""
        latents = self.encode(given[:, -self.context :])
        for _ in range(frames):
            latents = torch.cat([latents, self.sample(latents[:, -self.context :], rate)[:, None]], dim=1)
        return self.decode(latents[:, self.context :])

    def sample(self, context: Tensor, rate: Tensor) -> Tensor:
        """Euler's method along the flow. What follows the earlier frames of the context is known, and goes in clean."""
        latents, times = torch.randn_like(context[:, -1:]), context.new_zeros(context.shape[:2])
        levels = shifted(torch.linspace(1, 0, self.sampling_steps + 1)).tolist()
        for time, following in pairwise(levels):
            times[:, -1] = time
            clean = self.network(torch.cat([context[:, 1:], latents], dim=1), context, times, rate)[:, -1:]
            latents = latents + (time - following) * (clean - latents) / time
        return latents[:, 0]

    def scores(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        given, future = self.frames_of(batch).tensor_split([self.context], dim=1)
        predicted = self.rollout(given, future.shape[1], rate_of(batch))
        return self._scores_of({"": predicted, "_copy_last": given[:, -1:].expand_as(future)}, future)

    def on_test_start(self) -> None:
        batch = self.sample_of("val", 64)
        self.extrapolation = batch and Extrapolation(batch | {"frames": self.frames_of(batch)}, self.context)

    def baseline_scores(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        guesses = self.extrapolation(batch) if self.extrapolation else {}
        return self._scores_of({f"_{name}": one for name, one in guesses.items()}, batch["frames"][:, self.context :])

    def _scores_of(self, guesses: dict[str, Tensor], future: Tensor) -> dict[str, Tensor]:
        return {
            name + suffix: psnr(guess[:, :frames], future[:, :frames])
            for suffix, guess in guesses.items()
            for name, frames in self.horizons.items()
        }

    def predict_step(self, batch: dict[str, Tensor], index: int) -> dict[str, Any]:
        given = batch["frames"][:, -self.context :]
        if given.shape[1] < self.context:
            raise Refused(f"This model needs {self.context} frames (model.context). data.start gives {given.shape[1]}.")
        new = self.rollout(given, int(batch["new_frames"]), rate_of(batch))
        return write_continuation(self, given, new, float(batch["rate"]))

    def log_images(self, batch: dict[str, Tensor], **_: Any) -> dict[str, Tensor]:
        """The true clip above the rollout, whose first frames are the given ones."""
        truth = self.frames_of(batch)[:4]
        given = truth[:, : self.context]
        predicted = torch.cat([given, self.rollout(given, truth.shape[1] - self.context, rate_of(batch)[:4])], dim=1)
        return {"frames": film_strips(truth, predicted), "rollout": videos(truth, predicted)}

    def frames_of(self, batch: dict[str, Tensor]) -> Tensor:
        if batch["frames"].shape[1] <= self.context:
            raise Refused(
                f"data.frames and data.held_out_frames must be above model.context ({self.context}), "
                "to leave a frame to predict."
            )
        return batch["frames"]


def rate_of(batch: dict[str, Tensor]) -> Tensor:
    """A data module of your own need not give one."""
    return batch.get("rate", batch["frames"].new_full([len(batch["frames"])], RATE))


def shifted(time: Tensor) -> Tensor:
    return TIME_SHIFT * time / (1 + (TIME_SHIFT - 1) * time)


def point_on_flow(data: Tensor, noise: Tensor, time: Tensor) -> Tensor:
    """The point at `time` on the line from the data (0) to the noise (1)."""
    time = time[..., None, None, None]
    return (1 - time) * data + (LEAST_NOISE + (1 - LEAST_NOISE) * time) * noise
