import shutil

import pytest
import torch
from PIL import Image
from support.sweep import copy_as_killed_after

import unpause
from unpause.recipes.clips.scenes import Scenes

SMALL = ["data.size=16", "data.batch_size=2", "data.val_clips=2", "data.test_clips=2", "model.width=16"]
SHORT = ["trainer.val_check_interval=2", "trainer.log_every_n_steps=1", "checkpoint={every: 1, keep: 9}"]
TOKENIZER = ["train", "recipe:tokenizer", *SMALL, *SHORT, "model.codes=32", "trainer.max_steps=8"]
WORLD = ["train", "recipe:worldmodel", *SMALL, *SHORT, "model.sampling_steps=2", "trainer.max_steps=4"]


@pytest.mark.slow
def test_the_world_model_trains_on_a_frozen_tokenizer_and_resumes_without_its_run(lab):
    lab.run(*TOKENIZER, "--run-dir", "tokenizer")
    assert {"test/psnr", "test/psnr_thumbnail", "test/psnr_untrained", "test/codebook_usage"} <= set(
        lab.metrics("tokenizer")[-1]
    )
    assert list(lab.folder.glob("tokenizer/media/test/reconstructions/*.png"))
    tokenizer = unpause.load_model(lab.folder / "tokenizer").network.state_dict()

    lab.run(*WORLD, "model.tokenizer=tokenizer", "--run-dir", "world")
    scores = lab.metrics("world")[-1]
    for score in "test/psnr", "test/next_frame_psnr", "test/rollout_psnr":
        rivals = [scores[f"{score}_{kind}"] for kind in ("copy_last", "blur", "shift", "flow")]
        assert scores[f"{score}_untrained"] == max(rivals)
    assert list(lab.folder.glob("world/media/test/rollout/*.mp4"))

    shutil.rmtree(lab.folder / "tokenizer")
    copy_as_killed_after(lab.folder / "world", 2, lab.folder / "resumed")
    assert "Resuming at step 2: exact" in lab.run(*WORLD, "model.tokenizer=tokenizer", "--run-dir", "resumed")
    lab.assert_same("world", "resumed")
    carried = unpause.load_model(lab.folder / "resumed").earlier.state_dict()
    torch.testing.assert_close(carried, tokenizer, rtol=0, atol=0)

    (lab.folder / "mine").mkdir()
    for number in range(4):
        Image.linear_gradient("L").rotate(number).save(lab.folder / f"mine/{number}.png")
    assert "needs 3 frames" in lab.run("predict", "world", "data.start=mine/0.png", expect=2)
    lab.run("predict", "world", "data.start=mine", "-o", "new.pt")
    assert torch.load(lab.folder / "new.pt")["frames"].shape == (1, 16, 3, 16, 16)
    assert list(lab.folder.glob("world/evaluations/*/media/predict/continued.mp4"))


@pytest.mark.parametrize("override", [[], ["model.tokenizer=absent"]])
def test_the_world_model_without_a_tokenizer_says_what_to_type(lab, override):
    output = lab.run(*WORLD, *override, expect=2)
    assert "unpause train recipe:tokenizer -n tokenizer" in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_a_tokenizer_that_does_not_fit_is_refused(lab):
    lab.run(*TOKENIZER, "model.channels=4", "--run-dir", "narrow")
    assert "Add model.channels=4" in lab.run(*WORLD, "model.tokenizer=narrow", expect=2)
    lab.run(*WORLD, "model.tokenizer=narrow", "model.channels=4", "--run-dir", "world")
    assert "world is not a run of recipe:tokenizer" in lab.run(*WORLD, "model.tokenizer=world", expect=2)
    shutil.copytree(lab.folder / "narrow", lab.folder / "other", symlinks=True)
    changed = ["-r", "world", "model.tokenizer=other", "trainer.max_steps=6", "--allow-change"]
    assert "trained with model.tokenizer=narrow" in lab.run("train", *changed, expect=2)


@pytest.mark.slow
def test_codebook_usage_on_two_ranks_is_that_of_all_samples(lab):
    lab.run(*TOKENIZER, "trainer.devices=2", "trainer.accelerator=cpu", "--run-dir", "two", ranks=2)
    model = unpause.load_model(lab.folder / "two")
    clips = Scenes("test", 2, frames=1, size=(16, 16), turns=0.1)
    codes = model.network.quantize(model.network.encode(torch.cat([clips[0]["frames"], clips[1]["frames"]]))).codes
    assert lab.metrics("two")[-1]["test/codebook_usage"] == sum(len(branch.unique()) for branch in codes) / 64
