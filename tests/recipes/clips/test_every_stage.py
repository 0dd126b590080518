"""All seven stages, a few steps each, under the settings that a larger run would use."""

import numpy as np
import pytest
from PIL import Image

SMALL = ["data.size=[16,24]", "data.batch_size=2", "trainer.max_steps=4", "trainer.limit_test_batches=1"]
EARLIER = {
    "tokenizer": None,
    "worldmodel": "model.tokenizer=tokenizer",
    "video": None,
    "video-conditioned": "init.from=video",
    "video-actions": "init.from=video-conditioned",
    "warp": None,
    "tryon": "model.warp=warp",
}


def train_stages(lab, names, *settings, **options):
    for name in names:
        earlier = filter(None, [EARLIER[name]])
        lab.run("train", f"recipe:{name}", *SMALL, *earlier, *settings, "--run-dir", name, **options)
        scores = [value for key, value in lab.metrics(name)[-1].items() if key.startswith("test/")]
        assert len(scores) > 1
        assert np.isfinite(scores).all()
        assert list(lab.folder.glob(f"{name}/media/test/*/*.png"))


@pytest.mark.slow
def test_the_video_stages_train_on_a_users_frames_and_actions(lab):
    (lab.folder / "mine/drive").mkdir(parents=True)
    for number in range(24):
        Image.linear_gradient("L").rotate(5 * number).save(lab.folder / f"mine/drive/{number}.png")
    np.savetxt(lab.folder / "mine/drive.csv", np.ones((24, 2)), delimiter=",")
    train_stages(lab, list(EARLIER)[:5], "data.folder=mine")


@pytest.mark.slow
def test_every_stage_trains_on_two_ranks(lab):
    train_stages(lab, EARLIER, "trainer.accelerator=cpu", "trainer.devices=2", ranks=2)


@pytest.mark.slow
def test_every_stage_trains_in_mixed_precision(lab):
    train_stages(lab, EARLIER, "trainer.accelerator=cpu", "trainer.precision=bf16-mixed")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_every_stage_trains_on_a_gpu(lab, precision):
    train_stages(lab, EARLIER, "trainer.accelerator=gpu", "trainer.devices=1", f"trainer.precision={precision}")
