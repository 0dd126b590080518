"""One LightningModule for the three stages; their configs switch its parts on."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unpause import Refused
from unpause.optim import warmup_cosine
from unpause.recipes.clips.baselines import Extrapolation
from unpause.recipes.clips.display import film_strips, videos
from unpause.recipes.clips.quality import psnr
from unpause.recipes.clips.scored import Scored
from unpause.recipes.clips.starts import write_continuation
from unpause.recipes.vista import edm
from unpause.recipes.vista.baselines import aligned, best_linear_filter
from unpause.recipes.vista.unet import Condition, VideoUNet, first_frames

WILD = 4  # times an action, to get one that the model has never seen


class Example(NamedTuple):
    clips: Tensor
    clean: Tensor
    """Which of their frames go in without noise."""
    noisy: Tensor
    sigma: Tensor
    condition: Condition


class VideoDiffusion(Scored):
    """
    Args:
        widths: Channels at each level of the U-Net. Each level halves the picture.
        given_frames: Up to this many first frames of a clip go in clean. 0 switches latent replacement off.
        dynamics_weight, structure_weight: Of the losses on motion and on fine detail.
        lora_rank, action_size: The adapters and the action input. 0 leaves them out.
        condition_dropout: How often the first frame, and how often the action, is hidden in training.
        guidance: 1 is none. Above that, a sample moves away from what it would be without frame and action.
        spatial_rate: The share of the learning rate for layers that work within one frame.
        noise_mean: Of the logarithm of the noise levels in training. Higher ones teach more of motion, less of detail.
        ensemble: How many samples a reward compares.
    """

    untrained = ("copy_last", "blur", "shift", "flow", "linear")
    network_class: ClassVar[type[nn.Module]] = VideoUNet
    scale: ClassVar[float] = 2
    """Brings the pixels to about unit variance."""

    def __init__(
        self,
        widths: Sequence[int] = (24, 48),
        given_frames: int = 0,
        dynamics_weight: float = 0,
        structure_weight: float = 0,
        lora_rank: int = 0,
        action_size: int = 0,
        condition_dropout: float = 0.15,
        guidance: float = 1,
        sampling_steps: int = 8,
        learning_rate: float = 3e-3,
        spatial_rate: float = 1,
        noise_mean: float = 1,
        ensemble: int = 4,
    ) -> None:
        super().__init__()
        if sampling_steps < 1 or len(widths) < 2:
            raise Refused("model.sampling_steps must be at least 1, and model.widths needs at least two numbers.")
        if ensemble < 2:
            raise Refused(f"model.ensemble is {ensemble}. A variance needs at least 2 samples.")
        self.save_hyperparameters()
        self.given_frames, self.action_size, self.condition_dropout = given_frames, action_size, condition_dropout
        self.dynamics_weight, self.structure_weight, self.noise_mean = dynamics_weight, structure_weight, noise_mean
        self.guidance, self.sampling_steps, self.ensemble = guidance, sampling_steps, ensemble
        self.learning_rate, self.spatial_rate = learning_rate, spatial_rate
        self.seen = max(1, given_frames)  # how many frames a scored sample is shown
        self.network = self.network_class(list(widths), given_frames > 0, lora_rank, action_size)

    def configure_optimizers(self) -> Any:
        temporal: list[Tensor] = []
        spatial: list[Tensor] = []
        for name, parameter in self.network.named_parameters():
            if parameter.requires_grad:
                (temporal if "temporal" in name or "embed_given" in name else spatial).append(parameter)
        groups: list[dict[str, Any]] = [
            {"name": "temporal", "params": temporal},
            {"name": "spatial", "params": spatial, "lr": self.learning_rate * self.spatial_rate},
        ]
        optimizer = torch.optim.Adam(groups, self.learning_rate, betas=(0.9, 0.95), foreach=True)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = warmup_cosine(optimizer, steps // 20, steps, floor=0.05)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def forward(self, noisy: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        return self.network(noisy, sigma, condition)

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        loss = self.loss(self._corrupt(batch))
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def _corrupt(self, batch: dict[str, Tensor]) -> Example:
        clips = self.scale * self._frames(batch)
        sigma = (self.noise_mean + 1.6 * torch.randn(len(clips), 1, 1, 1, 1, device=self.device)).exp()
        # The offset lets the model move a frame's overall brightness.
        noise = torch.randn_like(clips) + 0.02 * torch.randn_like(clips[..., :1, :1])
        # Each number of clean frames is twice as likely as the one below it.
        odds = 2.0 ** torch.arange(self.given_frames + 1, device=self.device)
        given = torch.multinomial(odds, len(clips), replacement=True)
        clean = first_frames(given, clips.shape[1])[..., None, None, None]
        condition = Condition(self._drop(clips[:, 0]), given, self._drop(mark_known(actions_of(batch))))
        return Example(clips, clean, torch.where(clean, clips, clips + sigma * noise), sigma, condition)

    def _drop(self, condition: Tensor) -> Tensor:
        kept = torch.rand(len(condition), device=self.device) >= self.condition_dropout
        return condition * kept.view(-1, *[1] * (condition.ndim - 1))

    def loss(self, example: Example) -> Tensor:
        return self.denoising_loss(self(example.noisy, example.sigma, example.condition), example)

    def denoising_loss(self, predicted: Tensor, example: Example) -> Tensor:
        clips = example.clips
        predicted = torch.where(example.clean, clips, predicted)
        error = (predicted - clips).square()
        if self.dynamics_weight:
            error = error * (1 + self.dynamics_weight * edm.dynamics_weight(predicted, clips))
        if self.structure_weight:
            error = error + self.structure_weight * edm.high_pass(predicted - clips).square()
        return (edm.loss_weight(example.sigma) * error).mean()

    @torch.no_grad()
    def sample(self, start: Tensor, action: Tensor, noise: Tensor, guidance: float | Tensor) -> Tensor:
        """A clip of the shape of `noise` that continues the frames in `start`. `action` has a row for each frame."""
        first, start = self.scale * start[:, 0], self.scale * start[:, : self.given_frames]
        condition = Condition(first, torch.full((len(start),), start.shape[1], device=self.device), mark_known(action))
        blank = Condition(torch.zeros_like(first), condition.given, torch.zeros_like(condition.action))

        def denoiser(noisy: Tensor, level: float) -> Tensor:
            sigma = noisy.new_full((len(noisy), 1, 1, 1, 1), level)
            guess = self(noisy, sigma, condition)
            if self.guidance == 1:
                return guess
            free = self(noisy, sigma, blank)
            return free + guidance * (guess - free)

        return edm.sample(denoiser, noise, start, edm.noise_levels(self.sampling_steps)) / self.scale

    def rollout(self, start: Tensor, action: Tensor, clip_frames: int) -> Tensor:
        """The new frames. `action` has a row for the last frame of `start`, and then one for each of them.

        The last frames of each clip are the first of the next.
        """
        self._check_length(clip_frames)
        overlap = max(1, self.given_frames)
        guidance = edm.guidance_triangle(clip_frames, self.guidance).to(self.device).view(-1, 1, 1, 1)
        video, count = start, action.shape[1] - 1
        while (done := video.shape[1] - start.shape[1]) < count:
            seed = video[:, -overlap:]
            rows = (torch.arange(clip_frames, device=self.device) + done + 1 - seed.shape[1]).clamp(0, count)
            noise = torch.randn(len(seed), clip_frames, *seed.shape[2:], device=self.device)
            clip = self.sample(seed, action[:, rows], noise, guidance)
            video = torch.cat([video, clip[:, seed.shape[1] :].clamp(-1, 1)], dim=1)
        return video[:, start.shape[1] :][:, :count]

    def reward(self, start: Tensor, action: Tensor, clip_frames: int) -> Tensor:
        """How sure the model is of what follows: exp(-variance) over an ensemble of rollouts, from 0 to 1."""
        ensemble = torch.stack([self.rollout(start, action, clip_frames) for _ in range(self.ensemble)])
        return (-(self.scale * ensemble.float()).var(0).flatten(1).mean(1)).exp()

    def scores(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        clips, action = self._frames(batch), actions_of(batch)
        start, noise = clips[:, : self.seen], torch.randn_like(clips)
        if self.given_frames or self.action_size:
            guesses = {
                "psnr": self.sample(start, action, noise, self.guidance),
                "psnr_copy_last": start[:, -1:].expand_as(clips),
            }
        else:
            # Nothing tells which way the clip will move, so even a perfect sample would be far from the true one.
            guesses = self._denoised(clips, noise, action)
        if self.action_size:
            shuffled = self._from_now_on(action.roll(1, 0), action)
            guesses["psnr_shuffled_actions"] = self.sample(start, shuffled, noise, self.guidance)
        return {name: psnr(guess[:, self.seen :], clips[:, self.seen :]) for name, guess in guesses.items()}

    def _denoised(self, clips: Tensor, noise: Tensor, action: Tensor) -> dict[str, Tensor]:
        sigma, noisy = clips.new_ones(len(clips), 1, 1, 1, 1), clips + noise / self.scale
        none = torch.zeros(len(clips), dtype=torch.long, device=self.device)
        guesses = {
            "denoising_psnr": self(self.scale * noisy, sigma, Condition(self.scale * clips[:, 0], none, action))
            / self.scale,
            "denoising_psnr_linear": best_linear_filter(noisy, clips[:, :1].expand_as(clips), clips),
        }
        if self.trainer.testing:
            guesses["denoising_psnr_shift"] = best_linear_filter(noisy, aligned(clips[:, 0], noisy), clips)
        return guesses

    def on_test_start(self) -> None:
        batch = self.sample_of("val", 64) if self.given_frames or self.action_size else None
        self.extrapolation = batch and Extrapolation(
            {"frames": self._frames(batch), "action": actions_of(batch)}, self.seen, self.action_size > 0
        )

    def baseline_scores(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        guesses = self.extrapolation(batch | {"action": actions_of(batch)}) if self.extrapolation else {}
        scores = {f"psnr_{name}": psnr(guess, batch["frames"][:, self.seen :]) for name, guess in guesses.items()}
        return scores | (self.rewards(batch["frames"], actions_of(batch)) if self.action_size else {})

    def rewards(self, clips: Tensor, action: Tensor) -> dict[str, Tensor]:
        choices = {"reward": action, "reward_wild_actions": self._from_now_on(WILD * action, action)}
        start, length = clips[:, : self.seen], clips.shape[1]
        return {name: self.reward(start, each[:, self.seen - 1 :], length) for name, each in choices.items()}

    def predict_step(self, batch: dict[str, Tensor], index: int) -> dict[str, Any]:
        request = batch["frames"][:, -self.seen :], batch["action"], int(batch["clip_frames"])
        result = write_continuation(self, request[0], self.rollout(*request), float(batch["rate"]))
        return result | ({"reward": self.reward(*request).tolist()} if self.action_size else {})

    def log_images(self, batch: dict[str, Tensor], rollout_frames: int = 18, **_: Any) -> dict[str, Tensor]:
        """Rows: the true clip, a sample, and with actions a sample for the opposite ones. A rollout holds the last."""
        clips, action = self._frames(batch)[:4], actions_of(batch)[:4]
        start, noise = clips[:, : self.seen], torch.randn_like(clips)
        actions = [action, self._from_now_on(-action, action)] if self.action_size else [action]
        samples = [self.sample(start, each, noise, self.guidance) for each in actions]
        rows = torch.arange(self.seen - 1, max(self.seen, rollout_frames)).clamp(max=clips.shape[1] - 1)
        rollout = torch.cat([start, self.rollout(start, action[:, rows], clips.shape[1])], dim=1)
        return {"frames": film_strips(clips, *samples), "rollout": videos(rollout)}

    def _from_now_on(self, other: Tensor, action: Tensor) -> Tensor:
        """The frames that the model is shown keep the actions that they were filmed with."""
        return torch.cat([action[:, : self.seen], other[:, self.seen :]], dim=1)

    def _frames(self, batch: dict[str, Tensor]) -> Tensor:
        self._check_length(batch["frames"].shape[1])
        return batch["frames"]

    def _check_length(self, clip_frames: int) -> None:
        if clip_frames <= (given := max(1, self.given_frames)):
            raise Refused(f"data.frames must be above {given} (model.given_frames), to leave a frame to predict.")


def actions_of(batch: dict[str, Tensor]) -> Tensor:
    """A row for each frame. A data module may give one for the whole clip."""
    action = batch["action"]
    return action if action.ndim == 3 else action[:, None].expand(-1, batch["frames"].shape[1], -1)


def mark_known(action: Tensor) -> Tensor:
    """Appends a 1, so that a hidden action, which is all zeros, is not mistaken for standing still."""
    return F.pad(action, (0, 1), value=1.0)
