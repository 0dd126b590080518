"""The classes that recipe runs of format 1 name still train, score and draw."""

import pytest
import torch

import unpause
from unpause.recipes.clips.data import ClipData
from unpause.recipes.clips.quality import psnr
from unpause.recipes.video.model import VideoDiffusion
from unpause.recipes.video.unet import move


def train(folder, target, frames=5, **model):
    data = {"_target_": "unpause.recipes.clips.data.ClipData", "size": 8, "frames": frames, "batch_size": 2}
    run = unpause.fit(
        {"_target_": f"unpause.recipes.{target}", **model},
        data | {"val_clips": 2, "test_clips": 2},
        run_dir=folder,
        trainer={"max_steps": 2, "accelerator": "cpu"},
        stages=["fit", "test"],
        media={"test_batches": 1},
    )
    assert run.metrics["test/psnr"] > 0 and list(folder.glob("media/test/*/*.png"))


def test_the_world_model_and_its_tokenizer(tmp_path):
    train(tmp_path / "one", "worldmodel.tokenizer.Tokenizer", frames=1, width=8, codes=8)
    train(tmp_path / "two", "worldmodel.model.WorldModel", tokenizer=str(tmp_path / "one"), width=8, sampling_steps=2)


def test_the_video_model(tmp_path):
    settings = {"given_frames": 3, "moved_weight": 4, "lora_rank": 2, "action_size": 2, "sampling_steps": 2}
    train(tmp_path, "video.model.VideoDiffusion", widths=[8, 8], **settings)


def test_the_video_model_with_actions_is_scored_from_one_frame():
    model = VideoDiffusion([8, 8], given_frames=3, action_size=2, sampling_steps=1)
    frames = torch.rand(2, 5, 3, 8, 8)
    scores = model.scores({"frames": frames, "action": torch.ones(2, 2)})
    assert torch.equal(scores["psnr_copy_last"], psnr(frames[:, :1], frames[:, 1:]))


def test_a_clip_has_one_action_and_no_rate():
    data = ClipData(size=8, frames=3, batch_size=2)
    data.setup("fit")
    assert {name: tuple(value.shape) for name, value in data.splits["val"][0].items()} == {
        "frames": (3, 3, 8, 8),
        "action": (2,),
    }


@pytest.mark.parametrize("pixels", [1, 2])
def test_the_velocity_field_fetches_each_pixel_from_so_far_away(pixels):
    clip = torch.randn(1, 1, 3, 5, 9)
    moved = move(clip, torch.tensor([pixels * 2 / 8, 0]).view(1, 1, 1, 1, 2))
    torch.testing.assert_close(moved[..., :-pixels], clip[..., pixels:], atol=1e-5, rtol=0)
