import warnings
from functools import partial

import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision
from support.toolkit import NAN, Net, Weights, assert_same, fitted, plain_trainer
from torch import nn

from unpause.callbacks import Guard
from unpause.errors import Diverged, Refused


def is_finite(trainer):
    state = [value for optimizer in trainer.optimizers for one in optimizer.state.values() for value in one.values()]
    tensors = [*trainer.lightning_module.state_dict().values(), *state]
    return all(tensor.isfinite().all() for tensor in tensors if isinstance(tensor, torch.Tensor))


def scaler(scale=2.0**16):
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]


class TwoOptimizers(Net):
    def __init__(self, bare=False, every=1, **settings):
        super().__init__(**settings)
        self.automatic_optimization, self.bare, self.every = False, bare, every

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers(use_pl_optimizer=not self.bare):
            self.manual_backward(self.loss(batch[0]))  # leaves gradients for the other optimizer
            if (batch_idx + 1) % self.every == 0:
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.05) for part in (self.net[2], self.net[:2])]


def test_healthy_run_is_the_same_with_and_without_the_guard():
    guarded, plain = fitted(Net, Guard()), fitted(Net)
    assert_same(guarded.lightning_module.state_dict(), plain.lightning_module.state_dict())
    assert guarded.logger.rows == plain.logger.rows
    assert "optimizer_step" not in vars(guarded.precision_plugin)


@pytest.mark.parametrize(
    ("how", "culprit"), [("input", "the loss"), ("loss", "the loss"), ("gradient", "the gradient of net.2.weight")]
)
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, partial(torch.optim.AdamW, fused=True), torch.optim.LBFGS])
def test_bad_step_is_skipped_and_named(how, culprit, optimizer, capsys):
    weights = Weights()
    trainer = fitted(partial(Net, [3], how, optimizer), Guard(), weights)
    assert weights.unchanged() == [3]
    assert is_finite(trainer)
    assert trainer.logger.values("guard/skipped") == [1]
    assert f"Step 3: {culprit} is not finite" in capsys.readouterr().err


def test_skipped_step_leaves_the_optimizers_count_alone():
    (state, *_) = fitted(partial(Net, [3]), Guard()).optimizers[0].state.values()
    assert state["step"] == 5


@pytest.mark.parametrize("how", ["input", "huge"])
def test_poisoned_statistics_are_put_back(how):
    weights = Weights()
    fitted(partial(Net, [3], how), Guard(), weights)
    assert weights.unchanged("net.1.running_mean") == weights.unchanged("net.1.running_var") == [3]


def test_buffer_that_is_replaced_at_each_step_is_put_back_and_a_mask_is_left_alone():
    class Tracking(Net):
        def __init__(self):
            super().__init__([3])
            self.register_buffer("mask", torch.full((2,), -torch.inf))
            self.register_buffer("mean", None)

        def loss(self, x):
            loss = super().loss(x)
            self.mean = loss.detach() + (0 if self.mean is None else self.mean)
            return loss

    trainer = fitted(Tracking, Guard())
    assert trainer.lightning_module.mean.item() == pytest.approx(
        torch.tensor(trainer.logger.values("loss_step")).nansum()
    )
    assert trainer.lightning_module.mask.isinf().all()


def test_buffer_that_a_later_hook_poisons_is_put_back_or_ends_the_run():
    class Smoothing(Net):
        def __init__(self):
            super().__init__([3, 6])
            self.register_buffer("total", torch.zeros(100))

        def on_train_batch_end(self, outputs, *_):
            self.total += outputs["loss"]

    trainer = fitted(Smoothing, Guard())
    expected = torch.tensor(trainer.logger.values("loss_step")).nansum().item()
    assert trainer.lightning_module.total[0].item() == pytest.approx(expected)
    with pytest.raises(Diverged, match="step 3: it poisoned the buffer total"):
        fitted(Smoothing, Guard(buffers_mb=50 / 2**20))


def test_expanded_buffer_beside_a_poisoned_one_is_left_alone():
    def model():
        net = Net([3])
        net.net[1].register_buffer("grid", torch.ones(1).expand(4))
        return net

    assert is_finite(fitted(model, Guard()))


def test_poisoned_buffer_without_a_copy_ends_the_run():
    with pytest.raises(Diverged, match=r"step 3: .*net\.1\.running_var.*buffers_mb"):
        fitted(partial(Net, [3]), Guard(buffers_mb=25 / 2**20))


def test_large_mask_is_not_taken_for_poison():
    def masked():
        model = Net([3])
        model.register_buffer("mask", torch.full((100,), -torch.inf))
        return model

    assert fitted(masked, Guard(buffers_mb=50 / 2**20)).logger.values("guard/skipped") == [1]


def test_run_diverges_only_after_patience_bad_steps_in_a_row():
    assert is_finite(fitted(partial(Net, [1, 2, 4, 5]), Guard(patience=3)))
    with pytest.raises(Diverged, match=r"step 4: the gradient of net\.2\.weight is not finite.* 3 bad in a row"):
        fitted(partial(Net, [2, 3, 4], "gradient"), Guard(patience=3))


def test_whole_accumulation_window_is_skipped_and_counts_once():
    weights = Weights()
    trainer = fitted(partial(Net, [3]), Guard(patience=2), weights, accumulate_grad_batches=2, val_check_interval=3)
    assert weights.unchanged() == [1, 3, 4, 5]
    assert is_finite(trainer)
    assert torch.tensor(trainer.logger.values("val/loss")).isfinite().all()


@pytest.mark.parametrize("bad", [1, 3, 7])
def test_epoch_mean_leaves_out_the_skipped_step(bad):
    logger = fitted(partial(Net, [bad]), Guard(), max_epochs=2).logger
    steps = torch.tensor(logger.values("loss_step")).view(2, 6)
    assert steps.isnan().sum() == 1
    assert logger.values("loss_epoch") == pytest.approx(steps.nanmean(1).tolist())


def test_zeroing_keeps_the_finite_entries_and_stops_only_on_bad_losses():
    weights = Weights()
    model = partial(Net, range(1, 7), "gradient", torch.optim.SGD)
    trainer = fitted(model, Guard(gradients="zero", patience=2), weights, gradient_clip_val=1.0)
    moved = weights.states[-1]["net.2.weight"] != weights.states[0]["net.2.weight"]
    assert moved.tolist() == [[False, True, True, True, True]]
    assert trainer.logger.values("guard/zeroed")[-1] == 6
    with pytest.raises(Diverged, match="step 3: the loss"):
        fitted(partial(Net, [2, 3]), Guard(gradients="zero", patience=2))


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("how", ["input", "gradient"])
def test_manual_optimization_skips_every_optimizer_and_drops_leftover_gradients(bare, how):
    weights = Weights()
    trainer = fitted(partial(TwoOptimizers, bare, bad=[3], how=how), Guard(), weights)
    assert weights.unchanged("net.2.weight") == weights.unchanged("net.0.weight") == [3]
    assert is_finite(trainer)


def test_model_that_accumulates_by_hand_still_diverges():
    with pytest.raises(Diverged, match="step 6"):
        fitted(partial(TwoOptimizers, every=3, bad=range(7), how="gradient"), Guard(patience=2))


def test_step_that_returns_none_is_no_bad_step_but_its_buffers_are_repaired():
    class Wary(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch[0])
            return loss if loss.isfinite() else None

    trainer = fitted(partial(Wary, [2, 3]), Guard(patience=1))
    assert is_finite(trainer) and not trainer.logger.values("guard/skipped")


def test_users_hooks_never_see_the_gradients_of_a_skipped_step():
    class Reading(Net):
        def on_before_optimizer_step(self, optimizer):
            assert self.net[0].weight.grad.isfinite().all()

    assert is_finite(fitted(partial(Reading, [3]), Guard(), gradient_clip_val=1, gradient_clip_algorithm="value"))


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, partial(torch.optim.AdamW, fused=True)])
def test_scalers_overflows_do_not_count(optimizer):
    weights, model = Weights(), partial(Net, optimizer=optimizer, batches=12)
    guarded = fitted(model, Guard(patience=1), weights, plugins=scaler(2.0**22))
    assert 3 <= len(weights.unchanged()) < 12
    assert_same(
        guarded.lightning_module.state_dict(), fitted(model, plugins=scaler(2.0**22)).lightning_module.state_dict()
    )


def test_bad_loss_and_a_collapsed_scale_count_under_a_scaler():
    with pytest.raises(Diverged, match="step 3: the loss"):
        fitted(partial(Net, [2, 3]), Guard(patience=2), plugins=scaler(4.0))
    with pytest.raises(Diverged, match="step 4: the gradient"):
        fitted(partial(Net, range(7), "gradient"), Guard(patience=2), plugins=scaler(2.0**-14))


def test_closure_optimizer_is_rewound_when_a_later_evaluation_fails():
    class Cliff(Net):
        calls = 0

        def loss(self, x):
            self.calls += 1
            return super().loss(x) * (NAN if self.calls == 3 else 1)

    weights = Weights()
    fitted(partial(Cliff, optimizer=partial(torch.optim.LBFGS, max_iter=4)), Guard(), weights)
    assert weights.unchanged() == [1]


@pytest.mark.parametrize("gradients", ["skip", "zero"])
def test_sparse_gradients_are_checked(gradients):
    class Sparse(Net):
        def __init__(self):
            super().__init__([3], "gradient", torch.optim.SparseAdam)
            self.net = nn.Embedding(5, 2, sparse=True)

        def loss(self, x):
            rows = self.net(torch.tensor([1, 1, 2]))
            return rows.pow(2).sum() + ((rows[0, 0] * 0).sqrt() if self.spoils("gradient") else 0)

    weights = Weights()
    assert is_finite(fitted(Sparse, Guard(gradients=gradients), weights, limit_val_batches=0))
    assert weights.unchanged("net.weight") == ([3] if gradients == "skip" else [])


def test_large_finite_gradients_are_not_bad():
    class Steep(Net):
        def loss(self, x):
            return self.net[2].bias.sum() * 1e30

    trainer = fitted(
        partial(Steep, optimizer=torch.optim.SGD),
        Guard(patience=1),
        gradient_clip_val=1,
        gradient_clip_algorithm="value",
    )
    assert trainer.global_step == 6 and not trainer.logger.values("guard/skipped")


def test_update_that_overflows_is_never_saved(tmp_path):
    class Saving(Net):
        def on_train_batch_end(self, *_):
            self.trainer.save_checkpoint(tmp_path / "last.ckpt")

        def configure_optimizers(self):
            return torch.optim.Adam([self.net[2].bias], eps=0)

        def loss(self, x):
            return self.net[2].bias.sum() * 0

    with pytest.raises(Diverged, match=r"weight net\.2\.bias"):
        fitted(Saving, Guard())
    assert not list(tmp_path.iterdir())


def test_settings_are_checked():
    with pytest.raises(Refused, match=r"Did you mean guard\.patience"):
        Guard(patiense=3)
    with pytest.raises(Refused, match="watchdog"):
        Guard(timeout="1h")


@pytest.mark.gpu
def test_guard_adds_one_synchronisation_to_a_step_on_a_gpu(recwarn):
    def synchronisations(batches, *callbacks):
        recwarn.clear()
        trainer = plain_trainer(*callbacks, accelerator="cuda", devices=1, logger=False, limit_val_batches=0)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.fit(Net(batches=batches))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in recwarn)

    warnings.simplefilter("always")
    synchronisations(1)
    short, long = (synchronisations(batches, Guard()) - synchronisations(batches) for batches in (10, 30))
    assert long - short == 20


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_bad_step_is_skipped_on_a_gpu(precision):
    trainer = fitted(partial(Net, [3]), Guard(), accelerator="cuda", devices=1, precision=precision)
    assert is_finite(trainer) and trainer.logger.values("guard/skipped") == [1]


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
def test_weight_that_began_with_infinities_is_not_taken_for_divergence(hook, tmp_path):
    class Forbidding(Net):
        def __init__(self):
            super().__init__([3])
            self.transitions = nn.Parameter(torch.zeros(3))
            setattr(self, hook, lambda: self.transitions.data[2:].fill_(-torch.inf))

        def loss(self, x):
            return super().loss(x) + self.transitions.logsumexp(0)

        def on_train_batch_end(self, *_):
            self.trainer.save_checkpoint(tmp_path / "last.ckpt")

    assert fitted(Forbidding, Guard()).logger.values("guard/skipped") == [1]
