import warnings

import torch
from support.models import Data, Model
from support.sweep import TRAINER, copy_as_killed_after

import unpause
from unpause.engine.kernels import has_cudnn_dropout


class Quiet(Model):
    """It silences all warnings, and calls one of the few kernels that are not deterministic on a CPU."""

    def __init__(self):
        super().__init__()
        warnings.filterwarnings("ignore")

    def loss(self, batch):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        return super().loss(batch)


def test_resume_names_a_kernel_that_is_not_deterministic_though_warnings_are_silenced(tmp_path, capsys):
    sections = {"trainer": TRAINER | {"deterministic": "warn"}, "checkpoint": {"every": 3}}
    try:
        straight = unpause.fit(Quiet, Data, run_dir=tmp_path / "straight", **sections)
        unpause.fit(Quiet, Data, run_dir=copy_as_killed_after(straight.folder, 6, tmp_path / "run"), **sections)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "step 6: not exact (kernels that are not deterministic: put_;" in capsys.readouterr().out


def test_only_dropout_between_recurrent_layers_on_cuda_has_a_hidden_state():
    dropping, cuda = torch.nn.Sequential(torch.nn.GRU(1, 1, num_layers=2, dropout=0.1)), torch.device("cuda")
    assert has_cudnn_dropout(dropping, cuda)
    assert not has_cudnn_dropout(dropping, torch.device("cpu"))
    assert not has_cudnn_dropout(torch.nn.GRU(1, 1, num_layers=2), cuda)
