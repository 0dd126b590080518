import inspect
import re
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from support.sweep import assert_exact_from_every_save_point, copy_as_killed_after
from torch.utils.data import DataLoader

DOCUMENTED = re.search(r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/sequence.md").read_text(), re.S)[1]


class Waves(pl.LightningDataModule):
    """Two long waves, cut into five batches that continue each other."""

    def chunks(self, speed):
        wave = torch.sin(speed * torch.arange(42.0) + self.trainer.global_rank).view(2, 21, 1)
        pairs = zip(wave[:, :-1].split(4, 1), wave[:, 1:].split(4, 1), strict=True)
        return DataLoader(
            [(x, y.contiguous(), {"reset": index == 3}) for index, (x, y) in enumerate(pairs)], batch_size=None
        )

    def train_dataloader(self):
        return self.chunks(0.3)

    def val_dataloader(self):
        return {"": self.chunks(0.4), "fast": self.chunks(0.9)}


@pytest.mark.parametrize(
    "settings", [{"carry": "tbptt"}, {"carry": "reset", "n_context": 2}, {"carry": "bptt", "n_context": 2}]
)
def test_carried_state_is_exact_from_every_save_point(tmp_path, settings):
    model = yaml.safe_load(DOCUMENTED)["model"] | settings
    trainer = {"max_steps": 7, "val_check_interval": 2, "limit_val_batches": 2}
    run = assert_exact_from_every_save_point(tmp_path, model, Waves, trainer=trainer, ema={"evaluate": "both"})
    assert {"train/mae", "val/loss", "val/fast/mae", "val/ema/fast/mae"} <= set(run.metrics)


@pytest.mark.slow
def test_each_rank_gets_its_own_state_back(lab):
    imports = "import pytorch_lightning as pl\nimport torch\nfrom torch.utils.data import DataLoader\n"
    (lab.folder / "waves.py").write_text(imports + inspect.getsource(Waves))
    config = yaml.safe_load(DOCUMENTED) | {
        "data": {"_target_": "waves.Waves"},
        "trainer": {"max_epochs": 1, "accelerator": "cpu", "devices": 2, "use_distributed_sampler": False},
        "checkpoint": {"every": 1, "keep": 10},
    }
    (lab.folder / "waves.yaml").write_text(yaml.safe_dump(config))
    lab.run("train", "waves.yaml", "--run-dir", "straight", ranks=2)
    copy_as_killed_after(lab.folder / "straight", 2, lab.folder / "resumed")
    assert "Resuming at step 2: exact" in lab.run("train", "waves.yaml", "--run-dir", "resumed", ranks=2)
    lab.assert_same("straight", "resumed")
