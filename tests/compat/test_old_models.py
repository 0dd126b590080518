"""Lightning 1.x and 0.9 model code on a stock Trainer."""

import argparse
import copy
import importlib

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from unpause import compat
from unpause.config.schema import Config

NATIVE = Config(model={"_target_": "unused.Model"})
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def prepared():
    with compat.prepare(NATIVE):
        yield


def batches(count=4):
    return DataLoader(torch.arange(1.0, count + 1), batch_size=1)


def adapted(model, lightning=pl, config=NATIVE, **settings):
    settings = {"max_epochs": 1, "num_sanity_val_steps": 0, "enable_model_summary": False, **QUIET, **settings}
    trainer = lightning.Trainer(**settings)
    compat.adapt(model, None, trainer, config)
    return trainer


def fit(model, validation=None, **settings):
    trainer = adapted(model, **settings)
    trainer.fit(model, batches(), validation)
    return trainer


class Ramp(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
        self.seen = []

    def training_step(self, batch, batch_idx):
        return -(self.weight * batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


class TwoRampsBody:
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
        self.seen = []

    def training_step(self, batch, batch_idx, optimizer_idx):
        self.seen.append((self.global_step, optimizer_idx, self.first.requires_grad, self.second.requires_grad))
        return -((self.first + 10 * self.second) * batch).sum()

    def configure_optimizers(self):
        return [torch.optim.SGD([weight], 1.0) for weight in (self.first, self.second)], []


class TwoRamps(TwoRampsBody, pl.LightningModule):
    pass


def test_modern_model_is_left_alone(capsys):
    model = Ramp()
    trainer = adapted(model)
    assert type(model) is Ramp
    assert trainer.callbacks == []
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("name", ["pytorch_lightning", "lightning.pytorch"])
def test_optimizers_take_turns_within_one_step(name, capsys):
    lightning = importlib.import_module(name)
    model = type("Model", (TwoRampsBody, lightning.LightningModule), {"__module__": __name__})()
    trainer = fit(model, lightning=lightning)
    assert model.seen[:4] == [(0, 0, True, False), (0, 1, False, True), (1, 0, True, False), (1, 1, False, True)]
    assert (trainer.global_step, model.first.item(), model.second.item()) == (4, 10, 100)
    assert model.first.requires_grad and model.second.requires_grad
    assert capsys.readouterr().out.count("Compatibility:") == 1


def test_each_optimizer_accumulates_and_clips_its_own_gradients():
    model = TwoRamps()
    trainer = fit(model, accumulate_grad_batches=2, gradient_clip_val=20, gradient_clip_algorithm="value")
    assert (trainer.global_step, model.first.item(), model.second.item()) == (2, 1.5 + 3.5, 15 + 20)


def test_frequencies_share_out_the_batches_and_their_schedulers():
    class Alternating(TwoRamps):
        def configure_optimizers(self):
            optimizers, _ = super().configure_optimizers()
            halving = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
            return [
                {
                    "optimizer": each.optimizer,
                    "frequency": count,
                    "lr_scheduler": {"scheduler": each, "interval": "step"},
                }
                for each, count in zip(halving, (2, 1), strict=True)
            ]

    model = Alternating()
    trainer = fit(model)
    assert [turn[1] for turn in model.seen] == [0, 0, 1, 0]
    assert [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers] == [0.125, 0.5]


def test_old_model_trains_in_training_mode_throughout():
    model = TwoRamps()
    model.pretrained = nn.Dropout().eval()
    fit(model)
    assert model.pretrained.training


def test_modern_model_with_a_leftover_argument_keeps_its_frozen_modules():
    class Leftover(Ramp):
        def on_before_optimizer_step(self, optimizer, optimizer_idx=0):
            pass

    model = Leftover()
    model.pretrained = nn.Dropout().eval()
    fit(model)
    assert not model.pretrained.training


def test_lone_optimizer_leaves_the_default_of_optimizer_idx():
    class Optional(Ramp):
        def training_step(self, batch, batch_idx, optimizer_idx=None):
            self.seen.append(optimizer_idx)
            return super().training_step(batch, batch_idx)

    model = Optional()
    fit(model)
    assert model.seen == [None] * 4


def test_old_optimizer_hooks_learn_which_optimizer_is_meant():
    class Hooks(TwoRamps):
        def optimizer_step(self, epoch, batch_nb, optimizer, optimizer_idx, closure, on_tpu=False, using_lbfgs=False):
            if optimizer_idx == 0 or batch_nb % 2:
                optimizer.step(closure=closure)
            else:
                closure()

        def on_before_optimizer_step(self, optimizer, optimizer_idx):
            assert optimizer is self.trainer.optimizers[optimizer_idx]

        def backward(self, loss, optimizer, optimizer_idx):
            assert optimizer is self.trainer.optimizers[optimizer_idx]
            loss.backward()

    model = Hooks()
    fit(model)
    assert (model.first.item(), model.second.item()) == (10, 60)


def test_epoch_end_hooks_get_their_outputs_and_may_call_each_other():
    class Gathering(Ramp):
        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "scaled": batch * self.weight}

        def training_epoch_end(self, outputs):
            super().training_epoch_end(outputs)
            self.seen.append([(output["scaled"].item(), output["scaled"].requires_grad) for output in outputs])

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            return batch.item()

        def validation_epoch_end(self, outputs):
            self.seen.append(outputs)
            return {"val_count": len(outputs), "log": {"other": 7.0}}

        test_step = validation_step

        def test_epoch_end(self, outputs):
            return self.validation_epoch_end(outputs)

    model = Gathering()
    trainer = fit(model, [batches(2), batches(1)])
    assert model.seen == [[[1, 2], [1]], [(0, False), (2, False), (9, False), (24, False)]]
    assert trainer.test(model, batches(3), verbose=False) == [{"val_count": 3, "other": 7}]
    assert model.seen[-1] == [1, 2, 3]


def test_outputs_of_several_optimizers_come_as_one_list_for_each():
    class Gathering(TwoRamps):
        def training_epoch_end(self, outputs):
            self.seen = [len(each) for each in outputs]

    model = Gathering()
    fit(model)
    assert model.seen == [4, 4]


def test_old_signatures_and_removed_hooks_are_called():
    class Watcher(pl.Callback):
        def on_pretrain_routine_start(self, trainer, pl_module):
            pl_module.seen.append("routine")

        def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx):
            pl_module.seen.append(("validated", outputs, dataloader_idx))

        def on_train_epoch_end(self, trainer, pl_module, outputs):
            pl_module.seen.append(len(outputs))

    class Old(Ramp):
        def on_train_batch_end(self, batch, batch_idx, dataloader_idx):
            super().on_train_batch_end(batch, batch_idx, dataloader_idx)
            self.seen.append(batch.item())

        def transfer_batch_to_device(self, batch, device):
            return 2 * batch

        def validation_step(self, batch, batch_idx):
            return 1

        def validation_step_end(self, output):
            return output + 1

        def on_epoch_end(self):
            self.seen.append("epoch")

    model = Old()
    fit(model, batches(1), callbacks=[Watcher()])
    assert model.seen == ["routine", 2, 4, 6, 8, ("validated", 2, 0), "epoch", 4, "epoch"]


def test_callback_gets_back_the_state_that_it_returned(tmp_path):
    class Remembering(pl.Callback):
        restored = None

        def on_save_checkpoint(self, trainer, pl_module, checkpoint):
            return {"step": trainer.global_step}

        def on_load_checkpoint(self, trainer, pl_module, callback_state):
            self.restored = callback_state

    fit(Ramp(), callbacks=[Remembering()]).save_checkpoint(tmp_path / "old.ckpt")
    model, callback = Ramp(), Remembering()
    adapted(model, callbacks=[callback], max_epochs=2).fit(model, batches(), ckpt_path=tmp_path / "old.ckpt")
    assert callback.restored == {"step": 4}


def test_modern_model_with_several_loaders_keeps_its_modes_and_hears_nothing(capsys):
    class Modern(Ramp):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            pass

        def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx):
            self.seen.append(dataloader_idx)

    model = Modern()
    model.frozen = nn.Dropout().eval()
    fit(model, [batches(1), batches(1)])
    assert (model.seen, model.frozen.training, capsys.readouterr().out) == ([0, 1], False, "")


def test_helper_with_the_name_of_a_removed_hook_runs_once():
    class Modern(Ramp):
        def on_train_epoch_end(self):
            self.on_epoch_end()

        def on_epoch_end(self):
            self.seen.append("epoch")

    model = Modern()
    fit(model)
    assert model.seen == ["epoch"]


def test_key_logged_twice_keeps_the_first_arguments():
    class Twice(TwoRamps):
        def validation_step(self, batch, batch_idx):
            self.log("val/loss", batch.sum(), prog_bar=True, on_step=True, on_epoch=True, sync_dist=True)
            self.log_dict({"val/loss": batch.sum(), "val/more": 1.0})
            self.log("parts", {"a": 2.0}, sync_dist_op="mean")

    metrics = fit(Twice(), batches(3)).callback_metrics
    assert (metrics["val/loss_epoch"], metrics["val/more"], metrics["parts/a"]) == (2, 1, 2)


def test_model_of_lightning_0_9_trains_with_results_and_a_namespace():
    from pytorch_lightning import EvalResult, TrainResult

    class Ancient(Ramp):
        def __init__(self, hparams):
            super().__init__()
            self.hparams = hparams

        def train_dataloader(self):
            samples = torch.ones(self.hparams.size)
            return DataLoader(samples, sampler=DistributedSampler(samples))

        def training_step(self, batch, idx, val=False):
            loss = super().training_step(batch, idx)
            result = EvalResult(checkpoint_on=loss) if val else TrainResult(loss)
            result.log("val" if val else "train", loss, prog_bar=True)
            return result

        def validation_step(self, batch, idx):
            return self.training_step(batch, idx, val=True)

    model = Ancient(argparse.Namespace(size=3))
    trainer = adapted(model)
    trainer.fit(model, val_dataloaders=batches(3))
    assert trainer.callback_metrics == {"train": -2, "val": -6, "val_checkpoint_on": -6}
    assert trainer.num_gpus == 0


def test_copies_of_a_shimmed_model_are_of_the_users_class():
    model = TwoRamps()
    adapted(model)
    assert type(model) is not TwoRamps
    assert type(copy.deepcopy(model)) is TwoRamps
