import pytest
import torch
from torch.utils.data import default_collate

from unpause.recipes.clips import scenes
from unpause.recipes.clips.baselines import Extrapolation, blur, carry, find_flow, find_velocity
from unpause.recipes.clips.quality import psnr
from unpause.recipes.orbis.pca import PatchPca


def clips(split, turns=0):
    return default_collate([scenes.Scenes(split, 8, 6, (24, 24), turns)[index] for index in range(8)])


def scores(known, batch, given, follows_actions):
    future, extrapolation = batch["frames"][:, given:].clone(), Extrapolation(known, given, follows_actions)
    batch = batch | {"frames": torch.cat([batch["frames"][:, :given], torch.nan * future], dim=1)}
    guesses = extrapolation(batch) | {"copy": batch["frames"][:, given - 1 : given]}
    return {name: psnr(guess, future).mean() for name, guess in guesses.items()}


def test_the_search_finds_the_cameras_velocity_behind_the_balls():
    batch = clips("test")
    found = find_velocity(batch["frames"][:, 0], batch["frames"][:, 1:2])
    assert (found - batch["action"][:, 1] * scenes.CAMERA_SPEED * 24).abs().median() < 0.1


def test_the_flow_beats_a_blur_which_beats_a_copy_and_none_looks_ahead():
    result = scores(clips("val"), clips("test"), given=3, follows_actions=False)
    assert result["flow"] - 2 > result["blur"] > result["copy"] and result["shift"] > result["copy"]


@pytest.mark.parametrize("given", [1, 3])
def test_a_shift_by_the_actions_follows_a_camera_that_turns(monkeypatch, given):
    monkeypatch.setattr(scenes, "BALLS", {})
    known, batch = clips("val", turns=1), clips("test", turns=1)
    assert scores(known, batch, given, True)["shift"] > scores(known, batch, given, False)["shift"] + 5


def test_the_flow_carries_a_moving_square_on_and_leaves_the_rest():
    torch.manual_seed(0)
    frames, square = torch.rand(1, 3, 20, 20).repeat(3, 1, 1, 1), torch.rand(3, 8, 8)
    for frame in range(3):
        frames[frame, :, 6:14, 2 + 2 * frame : 10 + 2 * frame] = square
    flow = find_flow(frames[:1], frames[1:2])
    assert (flow[0, 10, 8].tolist(), flow[0, 1, 1].tolist()) == ([2, 0], [0, 0])
    carried = carry(frames[1:2], flow, torch.zeros(1, 1, 2), behind=frames[None, 1:2])
    torch.testing.assert_close(carried[0, 0, :, 8:12, 8:13], frames[2, :, 8:12, 8:13], atol=0.06, rtol=0)


def test_a_blur_keeps_a_flat_picture_flat_up_to_its_edge():
    torch.testing.assert_close(blur(torch.ones(1, 3, 8, 12), 1 / 4), torch.ones(1, 3, 8, 12))


def test_pca_restores_patches_that_have_no_more_numbers_than_it_keeps():
    known, new = torch.rand(2, 8, 3, 4, 4).repeat_interleave(4, -1).repeat_interleave(4, -2)
    torch.testing.assert_close(PatchPca(known, patch=4, numbers=3)(new).float(), new)
    assert psnr(PatchPca(known, patch=4, numbers=2)(new), new).max() < 30
