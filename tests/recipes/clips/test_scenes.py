import numpy as np
import pytest
import torch
from skimage.registration import phase_cross_correlation

from unpause.recipes.clips import scenes
from unpause.recipes.clips.scenes import CAMERA_SPEED, PHOTOS, Scenes, bounce, draw_ball


@pytest.mark.parametrize("index", range(4))
def test_each_frames_action_is_the_cameras_move_to_it(monkeypatch, index):
    monkeypatch.setattr(scenes, "BALLS", {})
    clip = Scenes("test", 4, frames=3, size=(64, 96), turns=1)[index]
    frames = (clip["frames"].mean(1) * torch.hann_window(64)[:, None] * torch.hann_window(96)).numpy()
    for frame in 1, 2:
        down, right = phase_cross_correlation(frames[frame - 1], frames[frame], upsample_factor=10)[0]
        assert [right, down] == pytest.approx((clip["action"][frame] * 96 * CAMERA_SPEED).tolist(), abs=0.5)


@pytest.mark.parametrize(("turns", "courses"), [(0, 1), (1, 9)])
def test_the_camera_turns_as_often_as_asked(turns, courses):
    assert len(Scenes("val", 1, frames=9, size=(8, 8), turns=turns)[0]["action"].unique(dim=0)) == courses


def test_a_ball_keeps_its_speed_and_turns_back_at_the_edge():
    path = bounce(np.array([0.7, 0.5]), np.array([0.15, 0]), np.zeros((4, 2)), 0.1, np.array([0.9, 0.9]))
    assert path[:, 0] == pytest.approx([0.7, 0.85, 0.8, 0.65])


def test_a_ball_at_rest_drifts_against_the_camera():
    path = bounce(np.array([0.5, 0.5]), np.zeros(2), np.full((3, 2), 0.1), 0.1, np.array([0.9, 0.9]))
    assert path[:, 1] == pytest.approx([0.5, 0.4, 0.3])


def test_a_later_ball_hides_an_earlier_one():
    clip = torch.zeros(1, 3, 9, 15)
    for across, colour in (5.5, (1, 0, 0)), (7.5, (0, 1, 0)):
        clip = draw_ball(clip, np.array([[across, 4.5]]), 3, np.array(colour))
    assert [clip[0, :, 4, column].argmax().item() for column in (3, 7)] == [0, 1]
    assert not clip[..., 12:].any()


def test_a_clip_depends_only_on_its_number_and_its_split():
    train, val = (Scenes(split, 10, frames=2, size=(8, 8), turns=0.1) for split in ("train", "val"))
    assert torch.equal(train[3]["frames"], train[3]["frames"])
    assert not torch.equal(train[3]["frames"], train[8]["frames"])
    assert not torch.equal(train[3]["action"], val[3]["action"])


def test_only_training_clips_come_at_two_rates():
    clips = {split: Scenes(split, 30, frames=1, size=(8, 8), turns=0) for split in ("train", "test")}
    rates = {split: {some[index]["rate"].item() for index in range(30)} for split, some in clips.items()}
    assert rates == {"train": {5, 10}, "test": {5}}


def test_a_long_pan_stays_inside_the_photo():
    clips = Scenes("test", 20, frames=100, size=(8, 24), turns=0)
    assert {clips[index]["frames"].shape for index in range(20)} == {(100, 3, 8, 24)}


def test_each_photo_is_in_one_split_and_is_credited():
    names = [path.stem for path in PHOTOS.glob("*/*.jpg")]
    assert len(names) == len(set(names)) == 8
    assert all(name in (PHOTOS / "CREDITS.txt").read_text() for name in names)
