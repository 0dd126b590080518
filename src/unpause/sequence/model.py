"""Encoder, backbone, decoder and task as one LightningModule."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from unpause.errors import Refused
from unpause.optim import parameter_groups
from unpause.sequence.context import Carry, Context
from unpause.sequence.extras import call
from unpause.sequence.task import Task


class SequenceModel(pl.LightningModule):
    """Trains `decoder(backbone(encoder(inputs)))` on batches of (inputs, targets) or (inputs, targets, extras).

    The backbone is called as `backbone(features, state)` and returns (features, state), as a batch-first `nn.LSTM`
    does. Any part that has a parameter named after one of the extras, or `inputs`, is given that value.
    """

    def __init__(
        self,
        backbone: nn.Module,
        task: Task,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        carry: Carry = "none",
        n_context: int = 0,
        n_context_eval: int | None = None,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.0,
        layer_decay: float = 1.0,
        optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
        scheduler: Callable[..., Any] | None = None,
        scheduler_interval: Literal["step", "epoch"] = "step",
        scheduler_monitor: str | None = None,
    ) -> None:
        super().__init__()
        n_context_eval = n_context if n_context_eval is None else n_context_eval
        _check_carry(carry, n_context, n_context_eval)
        # The parameter groups carry these two, and would silently win over the optimizer's.
        if misplaced := {"lr", "weight_decay"} & set(getattr(optimizer, "keywords", ())):
            raise Refused(
                f"Remove {min(misplaced)} from the optimizer. Set the model's learning_rate and weight_decay."
            )
        if isinstance(backbone, nn.RNNBase) and not backbone.batch_first:
            raise Refused("The backbone would take a batch's rows for positions. Give it batch_first=true.")
        self.encoder = nn.Identity() if encoder is None else encoder
        self.backbone = backbone
        self.decoder = nn.Identity() if decoder is None else decoder
        self.task = task
        self.learning_rate = learning_rate
        self._weight_decay, self._layer_decay = weight_decay, layer_decay
        self._make_optimizer, self._make_scheduler = optimizer, scheduler
        self._scheduling = {"interval": scheduler_interval, "monitor": scheduler_monitor}
        # Apart, so that a validation in mid-epoch leaves the training state alone.
        self._train_context, self._eval_context = Context(carry, n_context), Context(carry, n_context_eval)
        self._eval_torchmetrics: dict[str, Any] = {}

    def forward(self, inputs: Tensor, state: Any = None, **extras: Any) -> tuple[Any, Any]:
        """The outputs for whole sequences, and the state after them. A state of None is a fresh one."""
        features, extras = self._encode(inputs, extras)
        features, state = call(self.backbone, features, self._or_fresh(state, inputs), extras=extras)
        return call(self.decoder, features, extras={**extras, "state": state}), state

    def step(self, inputs: Tensor, state: Any = None, **extras: Any) -> tuple[Any, Any]:
        """Advances one position: like `forward`, with no length axis. A part's own `step` is used if it has one."""
        features, extras = self._encode(inputs[:, None], extras)
        state = self._or_fresh(state, inputs)
        if backbone_step := getattr(self.backbone, "step", None):
            features, state = call(backbone_step, features[:, 0], state, extras={**extras, "inputs": inputs})
            features = features[:, None]
        else:
            features, state = call(self.backbone, features, state, extras=extras)
        if decoder_step := getattr(self.decoder, "step", None):
            return call(decoder_step, features[:, 0], extras={**extras, "inputs": inputs, "state": state}), state
        return call(self.decoder, features, extras={**extras, "state": state})[:, 0], state

    def training_step(self, batch: Sequence[Any], batch_index: int) -> Tensor:
        outputs, targets, extras = self._run(batch, batch_index, self._train_context)
        means = {
            name: values.float().mean() for name, values in self.task.measure(outputs, targets, extras, "train").items()
        }
        for name, mean in means.items():
            self.log(f"train/{name}", mean, prog_bar=name == "loss")
        for name, metric in self.task.torchmetrics.items():
            metric.update(outputs, targets)
            self.log(f"train/{name}", metric, on_step=False, on_epoch=True)
        for module in self.modules():
            if module is not self and isinstance(own := vars(module).get("metrics"), dict):
                self.log_dict({f"train/{name}": value for name, value in own.items()})
        return means["loss"]

    def validation_step(self, batch: Sequence[Any], batch_index: int, dataloader_idx: int = 0) -> Any:
        prefix = _prefix("val", self.trainer.val_dataloaders, dataloader_idx)
        return self._evaluate(batch, batch_index, "val", prefix)

    def test_step(self, batch: Sequence[Any], batch_index: int, dataloader_idx: int = 0) -> Any:
        prefix = _prefix("test", self.trainer.test_dataloaders, dataloader_idx)
        return self._evaluate(batch, batch_index, "test", prefix)

    def predict_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> Any:
        parts = [batch] if isinstance(batch, Tensor) else batch
        return self._run([*parts, None] if len(parts) == 1 else parts, batch_index, self._eval_context)[0]

    def on_validation_epoch_end(self) -> None:
        self._end_evaluation()

    def on_test_epoch_end(self) -> None:
        self._end_evaluation()

    def configure_optimizers(self) -> Any:
        groups = parameter_groups(
            self,
            lr=self.learning_rate,
            weight_decay=self._weight_decay,
            layer_decay=self._layer_decay,
            layers=getattr(self.backbone, "layers", None) if self._layer_decay != 1 else None,
        )
        optimizer = self._make_optimizer(groups)
        if self._make_scheduler is None:
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": self._make_scheduler(optimizer), **self._scheduling},
        }

    def _encode(self, inputs: Tensor, extras: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        extras = {**extras, "inputs": inputs}
        encoded = call(self.encoder, inputs, extras=extras)
        features, more = encoded if isinstance(encoded, tuple) else (encoded, {})
        return features, {**extras, **more}

    def _or_fresh(self, state: Any, inputs: Tensor) -> Any:
        if state is None and (default_state := getattr(self.backbone, "default_state", None)):
            return default_state(len(inputs), device=inputs.device)
        return state

    def _run(self, batch: Sequence[Any], batch_index: int, context: Context) -> tuple[Any, Any, dict[str, Any]]:
        inputs, targets, extras = _unpack(batch)
        state = context.state_before(inputs, extras, batch_index, lambda x, state, more: self(x, state, **more)[1])
        outputs, state = self(inputs, state, **extras)
        context.remember(inputs, extras, state)
        return outputs, targets, {**extras, "inputs": inputs}

    def _evaluate(self, batch: Sequence[Any], batch_index: int, split: str, prefix: str) -> Any:
        outputs, targets, extras = self._run(batch, batch_index, self._eval_context)
        for name, values in self.task.measure(outputs, targets, extras, split).items():
            self.log(
                f"{prefix}/{name}",
                values.float().sum() / max(values.numel(), 1),
                batch_size=values.numel() if values.ndim else len(extras["inputs"]),
                prog_bar=name == "loss",
                add_dataloader_idx=False,
                sync_dist=True,
            )
        if batch_index == 0:
            self._eval_torchmetrics[prefix] = copy.deepcopy(self.task.torchmetrics)
        for metric in self._eval_torchmetrics[prefix].values():
            if batch_index == 0:
                metric.reset()
            metric.update(outputs, targets)
        return {"outputs": outputs}

    def _end_evaluation(self) -> None:
        for prefix, metrics in self._eval_torchmetrics.items():
            for name, metric in metrics.items():
                self.log(f"{prefix}/{name}", metric.compute(), sync_dist=True)
        self._eval_torchmetrics.clear()
        self._eval_context.forget()


def _check_carry(carry: str, *contexts: int) -> None:
    if carry not in get_args(Carry):
        raise Refused(f"carry is {carry!r}. Choose one of {', '.join(get_args(Carry))}.")
    if not all(isinstance(count, int) and count >= 0 for count in contexts):
        raise Refused(f"n_context and n_context_eval count batches, from 0 up, but are {contexts}.")
    counts_batches = carry in ("reset", "bptt")
    if any(contexts) and not counts_batches:
        raise Refused(f"n_context has no effect with carry={carry}. Remove it, or choose carry=reset or carry=bptt.")
    if counts_batches and not any(contexts):
        raise Refused(f"carry={carry} needs n_context, the number of earlier batches that a batch may see.")


def _unpack(batch: Any) -> tuple[Tensor, Any, Mapping[str, Any]]:
    match batch:
        case (inputs, targets):
            return inputs, targets, {}
        case (inputs, targets, Mapping() as extras):
            return inputs, targets, extras
    raise TypeError("SequenceModel takes batches of (inputs, targets) or (inputs, targets, a dict of extras).")


def _prefix(split: str, loaders: Any, index: int) -> str:
    """val for a single loader, val/NAME for a dict of them and val/INDEX for a list. The name "" is plain val."""
    if isinstance(loaders, Mapping):
        name = list(loaders)[index]
        return f"{split}/{name}" if name not in ("", None) else split
    return f"{split}/{index}" if isinstance(loaders, list | tuple) and len(loaders) > 1 else split
