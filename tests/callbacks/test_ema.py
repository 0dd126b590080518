from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from support.toolkit import Net, Ramp, Twins, Weights, assert_same, fitted, plain_trainer
from torch import nn

from unpause.callbacks import EMA, Guard
from unpause.callbacks.ema import averaged_name
from unpause.errors import Refused


def saved(trainer, folder):
    trainer.save_checkpoint(folder / "saved.ckpt")
    return torch.load(folder / "saved.ckpt", weights_only=True)


def average_of(values, decay, start=0.0):
    for value in values:
        start = decay * start + (1 - decay) * value
    return start


def warmed_up():
    average = 0.0
    for step in range(1, 7):
        decay = min(0.4, (1 + step) / (10 + step))
        average = decay * average + (1 - decay) * step
    return average


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, average_of(range(1, 7), 0.9)),
        ({"cpu": True}, average_of(range(1, 7), 0.9)),
        ({"decay": 0.4, "warmup": True}, warmed_up()),
        ({"start": 3}, average_of([4, 5, 6], 0.9, start=3)),
        ({"start": 9}, 6),
        ({"every": 2}, average_of([2, 4, 6], 0.9)),
    ],
)
def test_decay_weighs_the_average_and_not_the_weights(settings, expected, tmp_path):
    checkpoint = saved(fitted(Ramp, EMA(**{"decay": 0.9, "warmup": False} | settings)), tmp_path)
    assert checkpoint["state_dict"]["weight"].item() == 6
    assert checkpoint["ema_state_dict"]["weight"].item() == pytest.approx(expected)


def test_one_update_a_step_under_accumulation_and_with_two_optimizers(tmp_path):
    class Double(Ramp):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.zero_grad()
                self.manual_backward(-self.weight.sum() / 2)
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([self.weight], 1.0) for _ in range(2)]

    for model, accumulation in (Ramp, 2), (Double, 1):
        trainer = fitted(
            model, EMA(decay=0.9, warmup=False), accumulate_grad_batches=accumulation, max_epochs=accumulation
        )
        assert saved(trainer, tmp_path)["ema_state_dict"]["weight"].item() == pytest.approx(
            average_of(range(1, 7), 0.9)
        )


def test_average_has_full_precision_when_the_weights_do_not(tmp_path):
    trainer = fitted(Ramp, EMA(decay=0.9999, warmup=False), precision="bf16-true")
    average = saved(trainer, tmp_path)["ema_state_dict"]["weight"]
    assert average.dtype == torch.float32
    assert average.item() == pytest.approx(average_of(range(1, 7), 0.9999), rel=1e-5)


def test_frozen_weights_and_plain_buffers_are_left_out_and_tied_ones_keep_both_names(tmp_path):
    def model():
        net = Net()
        net.net[0].requires_grad_(False)
        net.alias = net.net[2]
        net.register_buffer("mask", torch.full((2,), -torch.inf))
        return net

    names = set(saved(fitted(model, EMA()), tmp_path)["ema_state_dict"])
    pairs = {f"{owner}.{name}" for owner in ("net.1", "net.2", "alias") for name in ("weight", "bias")}
    assert names == pairs | {"net.1.running_mean", "net.1.running_var"}


def test_weight_that_is_unfrozen_later_is_averaged_from_its_old_value(tmp_path):
    class Thawing(Ramp):
        def on_train_epoch_start(self):
            self.weight.requires_grad_(self.current_epoch > 0)

        def training_step(self, batch, batch_idx):
            return -self.weight.sum() if self.weight.requires_grad else None

    checkpoint = saved(fitted(Thawing, EMA(decay=0.9, warmup=False), max_epochs=2), tmp_path)
    assert checkpoint["ema_state_dict"]["weight"].item() == pytest.approx(average_of(range(1, 7), 0.9))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_one_submodule_is_averaged_into_another(precision, tmp_path):
    def model():
        twins = Twins()
        nn.init.zeros_(twins.ema_net[0].weight)
        return twins

    weights = Weights()
    trainer = fitted(model, EMA(source="net", into="ema_net", decay=0.9, warmup=False), weights, precision=precision)
    checkpoint = saved(trainer, tmp_path)
    for key in "0.weight", "1.running_var":
        first, *later = (state[f"net.{key}"].float() for state in weights.states)
        average, received = checkpoint["ema_state_dict"][f"net.{key}"], checkpoint["state_dict"][f"ema_net.{key}"]
        torch.testing.assert_close(average, average_of(later, 0.9, first))
        assert_same(received, average.to(received.dtype))
    assert checkpoint["state_dict"]["ema_net.1.num_batches_tracked"] == 6


def test_validation_and_test_use_the_chosen_weights():
    average = pytest.approx(average_of(range(1, 7), 0.5))
    for evaluate, expected in {
        "raw": {"weight": 6},
        "ema": {"weight": average},
        "both": {"weight": 6, "ema/weight": average},
    }.items():
        trainer = fitted(Ramp, EMA(decay=0.5, warmup=False, evaluate=evaluate), num_sanity_val_steps=1)
        logged = {name: value for row in trainer.logger.rows for name, value in row.items() if name != "epoch"}
        assert logged == {f"val/{name}": value for name, value in expected.items()}
        results = trainer.test(trainer.lightning_module, verbose=False)
        assert results == [{f"test/{name}": value for name, value in expected.items()}]
        assert trainer.lightning_module.weight.item() == 6


@pytest.mark.parametrize("evaluate", ["ema", "both"])
def test_training_is_the_same_whichever_weights_validate(evaluate):
    class Drawing(Net):
        def loss(self, x):
            return super().loss(x + torch.randn_like(x))

        def validation_step(self, batch, batch_idx):
            super().validation_step([batch[0] + torch.randn(3)], batch_idx)

    averaged, plain = (
        fitted(Drawing, *callbacks, val_check_interval=2) for callbacks in ([EMA(evaluate=evaluate)], [])
    )
    assert_same(averaged.lightning_module.state_dict(), plain.lightning_module.state_dict())


def test_monitors_see_the_averaged_metric_once_for_each_validation():
    stopping = pl.callbacks.EarlyStopping("val/ema/weight", patience=3, check_on_train_epoch_end=False)
    assert fitted(Ramp, EMA(evaluate="both"), stopping, max_epochs=9).current_epoch == 4


def test_save_while_the_average_is_swapped_in_keeps_both(tmp_path):
    class Saving(Ramp):
        def on_validation_epoch_end(self):
            self.checkpoint = saved(self.trainer, tmp_path)

    checkpoint = fitted(Saving, EMA(decay=0.5, warmup=False, evaluate="ema")).lightning_module.checkpoint
    assert checkpoint["state_dict"]["weight"].item() == 6
    assert checkpoint["ema_state_dict"]["weight"].item() == pytest.approx(average_of(range(1, 7), 0.5))


def test_exception_during_validation_leaves_the_raw_weights():
    class Failing(Ramp):
        def validation_step(self, batch, batch_idx):
            raise ValueError("on purpose")

    for evaluate in "ema", "both":
        model = Failing()
        with pytest.raises(ValueError, match="on purpose"):
            plain_trainer(EMA(evaluate=evaluate)).fit(model)
        assert model.weight.item() == 6


def test_new_trainer_tests_with_the_average_of_a_checkpoint(tmp_path):
    checkpoint = saved(fitted(Ramp, EMA()), tmp_path)
    results = plain_trainer(EMA(evaluate="ema")).test(Ramp(), ckpt_path=tmp_path / "saved.ckpt", verbose=False)
    assert results == [{"test/weight": checkpoint["ema_state_dict"]["weight"].item()}]


def test_skipped_step_does_not_poison_the_average(tmp_path):
    averages = saved(fitted(partial(Net, [3]), Guard(), EMA()), tmp_path)["ema_state_dict"]
    assert len(averages) == 8 and all(tensor.isfinite().all() for tensor in averages.values())


@pytest.mark.parametrize("settings", [{}, {"start": 2}, {"source": "net", "into": "ema_net"}])
def test_infinities_in_a_weight_or_a_buffer_stay_infinities(settings, tmp_path):
    class Masking(Twins):
        def __init__(self):
            super().__init__()
            for net in self.net, self.ema_net:
                net.forbidden = nn.Parameter(torch.tensor([0.0, -torch.inf]), requires_grad=net is self.net)
                net.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

        def loss(self, x):
            return super().loss(x) + (self.net.forbidden + self.net.mask).logsumexp(0)

    weights = Weights()
    checkpoint = saved(fitted(Masking, EMA(decay=0.9, warmup=False, **settings), weights), tmp_path)
    first, *later = (state["net.forbidden"] for state in weights.states[settings.get("start", 0) :])
    torch.testing.assert_close(checkpoint["ema_state_dict"]["net.forbidden"], average_of(later, 0.9, first))
    assert not any(tensor.isnan().any() for tensor in checkpoint["state_dict"].values())


def test_model_whose_state_dict_takes_no_arguments_is_averaged(tmp_path):
    class Partial(Ramp):
        def state_dict(self):
            return super().state_dict()

    assert 0 < saved(fitted(Partial, EMA()), tmp_path)["ema_state_dict"]["weight"] < 6


def test_source_that_does_not_train_is_named(capsys):
    fitted(Twins, EMA(source="net", into="ema_net"))
    fitted(Twins, EMA(source="ema_net", into="net"))
    assert capsys.readouterr().err.count("ema.source is ema_net, which has no trainable weights") == 1


def test_mistakes_are_refused_with_the_fix():
    with pytest.raises(Refused, match=r"no submodule nett\. Did you mean net\?"):
        fitted(Twins, EMA(source="nett"))
    with pytest.raises(Refused, match="Make it a copy of net"):
        fitted(Twins, EMA(source="net", into="ema_net.0"))
    with pytest.raises(Refused, match=r"ema\.into needs ema\.source"):
        EMA(into="ema_net")
    with pytest.raises(Refused, match=r"ema\.decay must be less than 1"):
        EMA(decay=1.0)


def test_averaged_metrics_stay_in_their_group():
    names = ["val/loss", "val_loss", "loss/dataloader_idx_1"]
    assert list(map(averaged_name, names)) == ["val/ema/loss", "ema/val_loss", "ema/loss/dataloader_idx_1"]


@pytest.mark.gpu
def test_average_on_the_cpu_matches_the_one_on_the_gpu(tmp_path):
    trainers = [fitted(Net, EMA(cpu=cpu, evaluate="both"), accelerator="cuda", devices=1) for cpu in (False, True)]
    on_gpu, on_cpu = (saved(trainer, tmp_path)["ema_state_dict"] for trainer in trainers)
    assert all(tensor.is_cpu for tensor in on_cpu.values())
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)
