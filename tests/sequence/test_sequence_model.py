import functools

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

from unpause import Refused
from unpause.optim import warmup_constant
from unpause.sequence import SequenceModel, Task


class RunningSum(nn.Module):
    """Its state is the sum of all that it has read. It notes the state that each batch starts from."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.started_from = {"train": [], "eval": []}

    def forward(self, features, state):
        if self.training == torch.is_grad_enabled():  # not a replay
            self.started_from["train" if self.training else "eval"].append(state if state is None else state.item())
        sums = (self.scale * features).cumsum(1) + (0 if state is None else state)
        return sums, sums[:, -1:]


def loader(*values, resets=None):
    """One batch for each value: a single row of length 1, whose target is 0."""
    batches = [[torch.tensor([[float(value)]]), torch.zeros(1, 1)] for value in values]
    if resets is not None:
        batches = [[*batch, {"reset": index in resets}] for index, batch in enumerate(batches)]
    return DataLoader(batches, batch_size=None)


def trainer(**settings):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(**{"max_epochs": 1, "num_sanity_val_steps": 0, "accelerator": "cpu", **quiet, **settings})


def summing(task=None, **settings):
    return SequenceModel(RunningSum(), task or Task(mse_loss), learning_rate=0.0, **settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [None] * 5),
        ({"carry": "reset", "n_context": 2}, [None, 1, 3, None, 8]),
        ({"carry": "bptt", "n_context": 2}, [None, 1, 3, 6, 12]),
        ({"carry": "tbptt"}, [None, 1, None, 4, 12]),
    ],
)
def test_state_is_carried_as_the_mode_says_and_is_fresh_in_each_epoch(settings, expected):
    model = summing(**settings)
    trainer(max_epochs=2).fit(model, loader(1, 2, 4, 8, 16, resets=[2]))
    assert model.backbone.started_from["train"] == expected * 2


def test_validation_has_its_own_state_and_context_length():
    model = summing(carry="reset", n_context=9, n_context_eval=1)
    trainer(val_check_interval=2).fit(model, loader(1, 2, 4, 8), [loader(100, 200, 400), loader(1000)])
    assert model.backbone.started_from == {"train": [None, 1, 3, 7], "eval": [None, 100, None, None] * 2}


def test_smaller_last_batch_starts_from_a_fresh_state():
    model = SequenceModel(nn.LSTM(2, 2, batch_first=True), Task(mse_loss), carry="tbptt")
    samples = [(torch.ones(3, 2), torch.zeros(3, 2))] * 5
    outputs = trainer().predict(model, DataLoader(samples, batch_size=2))
    assert not torch.allclose(outputs[1][0], outputs[0][0])
    torch.testing.assert_close(outputs[2][0], outputs[0][0])


def test_resetting_only_some_rows_is_an_error():
    samples = [(torch.ones(1), torch.ones(1), {"reset": reset}) for reset in (True, True, True, False)]
    with pytest.raises(ValueError, match="only some of its rows"):
        trainer().predict(
            SequenceModel(nn.LSTM(1, 1, batch_first=True), Task(mse_loss), carry="tbptt"), DataLoader(samples, 2)
        )


def test_replayed_batches_leave_gradients_intact_under_autocast():
    model = SequenceModel(RunningSum(), Task(mse_loss), encoder=nn.Linear(1, 1), carry="bptt", n_context=1)
    model.log = lambda *args, **kwargs: None
    for index, batch in enumerate(loader(1, 2)):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.training_step(batch, index)
        loss.backward()
        assert model.encoder.weight.grad is not None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"carry": "tbtt"}, "Choose one of none, reset, bptt, tbptt"),
        ({"carry": "bptt"}, "needs n_context"),
        ({"carry": "reset", "n_context": -1}, "from 0 up"),
        ({"n_context": 2}, "no effect"),
        ({"optimizer": functools.partial(torch.optim.SGD, lr=0.1)}, "Remove lr from the optimizer"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, message):
    with pytest.raises(Refused, match=message):
        summing(**settings)


def test_recurrent_backbone_that_reads_along_the_rows_is_refused():
    with pytest.raises(Refused, match="batch_first"):
        SequenceModel(nn.GRU(1, 1), Task(mse_loss))


@pytest.mark.parametrize("batch", [torch.ones(1, 2), [torch.ones(1, 2)]])
def test_prediction_needs_no_targets(batch):
    assert trainer().predict(summing(), DataLoader([batch], batch_size=None))[0].tolist() == [[1, 2]]


def test_metric_may_return_a_plain_number():
    model = summing(Task(mse_loss, metrics={"sum": lambda outputs, targets: outputs.sum().item()}))
    assert trainer().validate(model, loader(1, 3), verbose=False)[0]["val/sum"] == 2


def test_each_evaluation_loader_logs_under_its_name_with_its_own_torchmetrics():
    model = summing(Task(mse_loss, torchmetrics={"mae": MeanAbsoluteError()}))
    fitting = trainer()
    fitting.fit(model, loader(5, 7), {"": loader(1, 3), "long": loader(10)})
    assert {name: value.item() for name, value in fitting.callback_metrics.items()} == {
        "train/loss": 49,
        "train/mae": 6,
        "val/loss": 5,
        "val/mae": 2,
        "val/long/loss": 100,
        "val/long/mae": 10,
    }
    fitting.test(model, [loader(1), loader(2)], verbose=False)
    assert set(fitting.callback_metrics) == {"test/0/loss", "test/0/mae", "test/1/loss", "test/1/mae"}


def test_values_for_each_item_are_pooled_over_items_and_evaluation_may_have_its_own_loss():
    task = Task(mse_loss, val_loss=nn.L1Loss(), metrics={"per_token": lambda outputs, targets: outputs})
    batches = [(torch.ones(1, 3), torch.zeros(1, 3)), (torch.full((1, 1), 10.0), torch.zeros(1, 1))]
    [logged] = trainer().validate(summing(task), DataLoader(batches, batch_size=None), verbose=False)
    assert logged == {"val/per_token": (1 + 2 + 3 + 10) / 4, "val/loss": (2 + 10) / 2}


def test_metrics_of_submodules_are_logged():
    class Watched(nn.Identity):
        def forward(self, features):
            self.metrics = {"largest": features.max()}
            return features

    fitting = trainer()
    fitting.fit(summing(decoder=Watched()), loader(3))
    assert fitting.callback_metrics["train/largest"] == 3


def test_parts_are_given_the_extras_that_they_name():
    class Encoder(nn.Module):
        def forward(self, tokens, gain):
            return gain * tokens, {"offset": 100}

    class Decoder(nn.Module):
        def forward(self, features, inputs, offset, state):
            return features + offset, inputs, state

    model = summing(encoder=Encoder(), decoder=Decoder())
    outputs, _ = model(torch.ones(1, 2), gain=2, unused=0)
    assert [part.tolist() for part in outputs] == [[[102, 104]], [[1, 1]], [[4]]]


def test_step_uses_the_parts_own_step_and_default_state():
    class Recurrent(nn.Module):
        def default_state(self, rows, device):
            return torch.full((rows,), 10.0, device=device)

        def step(self, features, state):
            return features + state, state + 1

    class Decoder(nn.Module):
        def step(self, features):
            return -features

    model = SequenceModel(Recurrent(), Task(mse_loss), decoder=Decoder())
    outputs, state = model.step(torch.tensor([1.0, 2.0]))
    assert (outputs.tolist(), state.tolist()) == ([-11, -12], [11, 11])


def test_optimizer_and_scheduler_are_built_from_their_factories():
    model = SequenceModel(
        RunningSum(),
        Task(mse_loss),
        optimizer=functools.partial(torch.optim.SGD, momentum=0.5),
        scheduler=functools.partial(warmup_constant, warmup=10),
    )
    model.learning_rate = 0.1  # as the config's `lr` section does
    fitting = trainer()
    fitting.fit(model, loader(1, 1, 1))
    [group] = fitting.optimizers[0].param_groups
    assert (group["momentum"], group["lr"]) == (0.5, pytest.approx(0.04))
