"""The promise on a CUDA device."""

import pytest
import torch
from support.compare import assert_same_run
from support.models import Data, Gan, Model
from support.spread import Counting
from support.sweep import TRAINER, assert_exact_from_every_save_point, copy_as_killed_after
from torch import nn

import unpause

pytestmark = pytest.mark.gpu
GPU = {"accelerator": "gpu"}


@pytest.fixture(autouse=True)
def default_kernels():
    yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = False


class Vision(Model):
    """Convolutions, attention, dropout and a generator of its own, all on the device."""

    def __init__(self):
        super().__init__()
        self.lift = nn.Sequential(nn.Linear(4, 3 * 32 * 32), nn.Unflatten(1, (3, 32, 32)))
        self.convolve = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, 2))
        self.attend = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
        self.net = nn.Linear(64, 1)

    def on_fit_start(self):
        self.noise = torch.Generator(self.device).manual_seed(1)
        self.carried = torch.zeros((), device=self.device)

    def loss(self, batch):
        _, x, y = batch
        tokens = self.convolve(self.lift(x)).flatten(2).mT
        if self.training:
            tokens = tokens + torch.randn(64, generator=self.noise, device=self.device) + self.carried
            self.carried = tokens.detach().mean() / 10
        return nn.functional.mse_loss(self.net(self.attend(tokens).mean(1)), y)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_resume_is_exact(tmp_path, precision):
    trainer = GPU | {"precision": precision, "deterministic": True, "val_check_interval": 3}
    sections = {"ema": {"decay": 0.9}, "stages": ["fit", "test"], "checkpoint": {"monitor": "val/loss"}}
    assert_exact_from_every_save_point(tmp_path, Vision, lambda: Data(num_workers=2), trainer=trainer, **sections)


@pytest.mark.parametrize("model", [Counting, Gan])
@pytest.mark.parametrize("strategy", ["auto", "ddp_find_unused_parameters_true"])
def test_resume_is_exact_with_the_default_kernels(tmp_path, model, strategy):
    try:
        assert_exact_from_every_save_point(tmp_path, model, Data, trainer=GPU | {"strategy": strategy})
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def test_dropout_between_recurrent_layers_resumes_exactly(tmp_path):
    class Recurrent(Model):
        def __init__(self):
            super().__init__()
            self.net = nn.LSTM(1, 8, num_layers=2, dropout=0.5, batch_first=True)

        def loss(self, batch):
            return self.net(batch[1][..., None])[0].square().mean()

    assert_exact_from_every_save_point(tmp_path, Recurrent, Data, trainer=GPU | {"deterministic": True})


def resume(tmp_path, model, trainer, then=()):
    options = {"checkpoint": {"every": 3}}
    straight = unpause.fit(model, Data, run_dir=tmp_path / "straight", trainer=TRAINER | trainer, **options)
    folder = copy_as_killed_after(straight.folder, 6, tmp_path / "run")
    unpause.fit(model, Data, run_dir=folder, trainer=TRAINER | trainer | dict(then), **options)


def test_resume_line_names_the_setting_that_makes_kernels_deterministic(tmp_path, capsys):
    resume(tmp_path, Model, GPU | {"benchmark": True})
    assert "not exact (GPU kernels are not deterministic; set trainer.deterministic=true)" in capsys.readouterr().out


def test_resume_line_names_a_kernel_that_has_no_deterministic_form(tmp_path, capsys):
    class Pooling(Model):
        def loss(self, batch):
            return nn.functional.adaptive_avg_pool2d(self.net[0](batch[1]).view(-1, 1, 2, 4), (2, 3)).square().mean()

    resume(tmp_path, Pooling, GPU)
    assert "not exact (kernels that are not deterministic: adaptive_avg_pool2d_backward" in capsys.readouterr().out


def test_run_moves_from_a_gpu_to_the_cpu(tmp_path, capsys):
    resume(tmp_path, Counting, GPU, then={"accelerator": "cpu"})
    assert f"not exact (device {torch.cuda.get_device_name()} -> cpu" in capsys.readouterr().out


def test_attention_under_the_default_is_exact_or_says_that_it_is_not(tmp_path, capsys):
    resume(tmp_path, Vision, GPU | {"precision": "bf16-mixed"})
    output = capsys.readouterr().out
    if "step 6: exact" in output:
        assert_same_run(tmp_path / "straight", tmp_path / "run")
    else:
        assert "ttention" in output and "trainer.deterministic=true" in output


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_pauses_and_resumes_in_the_same_folder(lab, stage):
    pytest.importorskip("deepspeed")
    arguments = "trainer.accelerator=gpu", "trainer.devices=1", f"trainer.strategy=deepspeed_stage_{stage}"
    lab.train("straight", *arguments)
    lab.train("run", *arguments, stop="TERM@5", expect=75)
    assert "Resuming at step 5" in lab.train("run", *arguments)
    assert lab.checkpoints("run") == ["final.ckpt", "last.ckpt", "step-00000010.ckpt", "step-00000012.ckpt"]
    assert lab.metrics("run") == lab.metrics("straight")
