"""The scripts' own callbacks."""

from typing import Any

from pytorch_lightning import Callback

from unpause.callbacks import Media


class SetupCallback(Callback):
    """It made the run's folders and saved its config, which every run now does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


class CUDACallback(Callback):
    """It printed each epoch's time and memory, which the progress line now shows."""


class ImageLogger(Media):
    """The `media` callback under its old argument names."""

    def __init__(
        self,
        batch_frequency: int,
        max_images: int | None = None,
        clamp: bool = True,
        increase_log_steps: bool = True,
        rescale: bool = True,
        disabled: bool = False,
        log_on_batch_idx: bool = False,
        log_first_step: bool = False,
        log_images_kwargs: Any = None,
        log_before_first_step: bool = False,
        enable_autocast: bool = True,
        num_frames: int | None = None,
    ) -> None:
        super().__init__(
            every=batch_frequency,
            max_images=max_images or None,
            clamp=clamp,
            doubling=increase_log_steps,
            rescale=rescale,
            per_epoch=log_on_batch_idx,
            first_step=log_first_step,
            kwargs=dict(log_images_kwargs or {}),
            before_training=log_before_first_step,
            autocast=enable_autocast,
            frames=num_frames,
        )
        if disabled or max_images == 0:
            self.settings = self.settings.model_copy(update={"splits": []})
