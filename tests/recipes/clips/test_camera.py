import pytest
import torch
from skimage.registration import phase_cross_correlation

from unpause.recipes.clips.camera import PHOTOS, TOP_SPEED, CameraClips


@pytest.mark.parametrize("index", range(4))
def test_the_action_is_the_cameras_velocity(index):
    clip = CameraClips("test", 4, frames=3, size=(64, 96))[index]
    first, last = (frame.mean(0) for frame in clip["frames"][[0, 2]])
    window = torch.hann_window(64)[:, None] * torch.hann_window(96)
    down, right = phase_cross_correlation((first * window).numpy(), (last * window).numpy(), upsample_factor=10)[0]
    assert [right, down] == pytest.approx((clip["action"] * torch.tensor([96, 64]) * TOP_SPEED * 2).tolist(), abs=0.5)


def test_a_clip_depends_only_on_its_number():
    clips = CameraClips("train", 10, frames=2, size=(8, 8))
    assert torch.equal(clips[3]["frames"], clips[3]["frames"])
    assert not torch.equal(clips[3]["frames"], clips[8]["frames"])


def test_a_long_pan_stays_inside_the_photo():
    clips = CameraClips("test", 20, frames=100, size=(8, 8))
    assert {clips[index]["frames"].shape for index in range(20)} == {(100, 3, 8, 8)}


def test_each_photo_is_in_one_split_and_is_credited():
    names = [path.stem for path in PHOTOS.glob("*/*.jpg")]
    assert len(names) == len(set(names)) == 8
    assert all(name in (PHOTOS / "CREDITS.txt").read_text() for name in names)
