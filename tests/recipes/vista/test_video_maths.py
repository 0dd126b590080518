import math

import pytest
import torch

from unpause.recipes.vista import edm
from unpause.recipes.vista.baselines import best_linear_filter
from unpause.recipes.vista.layers import LoraConv, LoraLinear
from unpause.recipes.vista.model import VideoDiffusion


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_scalings_keep_input_target_and_loss_at_unit_size():
    sigma = torch.tensor([0.01, 1, 80], dtype=torch.float64)
    skip, out, into = edm.scalings(sigma)
    target_variance = ((1 - skip) ** 2 + (skip * sigma) ** 2) / out**2
    for value in into**2 * (1 + sigma**2), target_variance, edm.loss_weight(sigma) * out**2:
        torch.testing.assert_close(value, torch.ones_like(sigma))


def test_noise_levels_are_even_in_their_seventh_root():
    assert edm.noise_levels(3, highest=3**7, lowest=1) == pytest.approx([3**7, 2**7, 1, 0])


def test_sampling_with_the_ideal_denoiser_of_a_gaussian_returns_the_noise():
    noise = torch.randn(2, 3, 1, 4, 4)
    clip = edm.sample(lambda noisy, sigma: noisy / (1 + sigma**2), noise, noise[:, :0], edm.noise_levels(500))
    torch.testing.assert_close(clip, noise, rtol=0.02, atol=0)


def test_the_dynamics_weight_marks_wrong_motion_and_not_a_steady_error():
    truth = torch.randn(1, 3, 1, 1, 2)
    error = torch.tensor([[5, 0], [5, 3**0.5], [5, 3**0.5 + 2]]).view_as(truth).requires_grad_()
    weight = edm.dynamics_weight(truth + error, truth)
    torch.testing.assert_close(weight.view(3, 2), torch.tensor([[0, 0], [0, 0.6], [0, 0.8]]))
    assert not weight.requires_grad


@pytest.mark.parametrize(("down", "across", "kept"), [(0, 0, 0), (0, 5, 0), (0, 6, 1), (4, 4, 0), (4, 5, 1), (8, 8, 1)])
def test_the_high_pass_keeps_only_waves_outside_its_circle(down, across, kept):
    steps = torch.arange(16)
    wave = torch.cos(2 * math.pi * (down * steps[:, None] + across * steps) / 16)
    torch.testing.assert_close(edm.high_pass(wave), kept * wave, atol=1e-4, rtol=0)


def test_guidance_peaks_at_mid_clip():
    assert edm.guidance_triangle(5, 3).tolist() == [1, 2, 3, 2, 1]


def test_lora_adds_a_product_of_low_rank():
    layer, inputs = LoraLinear(6, 5, rank=2), torch.randn(8, 6)
    before = layer(inputs)
    torch.nn.init.normal_(layer.lora_up)
    torch.testing.assert_close(layer(inputs) - before, inputs @ layer.lora_down.T @ layer.lora_up.T)


def test_a_convolution_over_frames_mixes_only_neighbours_at_the_same_position():
    features = torch.randn(1, 5, 4, 2, requires_grad=True)
    LoraConv(2, 3, (3, 1), rank=1)(features)[0, 2, 1].sum().backward()
    assert features.grad[0].any(-1).nonzero().tolist() == [[1, 1], [2, 1], [3, 1]]


def test_the_linear_baseline_finds_an_exact_filter_where_there_is_one():
    truth, hint = torch.randn(2, 2, 3, 3, 8, 8)
    torch.testing.assert_close(best_linear_filter(2 * truth - hint, hint, truth), truth.double(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("given", [1, 2, 3])
def test_given_frames_come_back_unchanged(given):
    model, start = VideoDiffusion([8, 8], given_frames=3, sampling_steps=2), torch.rand(2, given, 3, 8, 8)
    clip = model.sample(start, torch.zeros(2, 5, 0), torch.randn(2, 5, 3, 8, 8), guidance=1)
    assert torch.equal(clip[:, :given], start)


@pytest.fixture
def steered():
    model = VideoDiffusion([8, 8], given_frames=3, action_size=2, sampling_steps=2)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def roll_out(model, action):
    torch.manual_seed(0)
    return model.rollout(torch.rand(1, 1, 3, 8, 8), action, clip_frames=5)


def test_a_guided_rollout_is_longer_than_a_clip_and_differs_from_an_unguided_one(steered):
    unguided = roll_out(steered, torch.ones(1, 10, 2))
    steered.guidance = 2.5
    assert unguided.shape == (1, 9, 3, 8, 8)
    assert not torch.equal(roll_out(steered, torch.ones(1, 10, 2)), unguided)


def test_a_late_turn_changes_a_rollout_from_its_own_clip_on(steered):
    straight, turning = torch.ones(2, 1, 9, 2)
    turning[:, 7:] = -1
    same = (roll_out(steered, straight) == roll_out(steered, turning)).flatten(2).all(2)
    assert same[0].tolist() == [True] * 6 + [False] * 2


def test_each_clip_of_a_rollout_gets_the_actions_of_its_own_frames(steered):
    asked = []
    steered.sample = lambda start, action, noise, guidance: asked.append(action.flatten().tolist()) or noise
    steered.rollout(torch.rand(1, 3, 3, 8, 8), torch.arange(5).view(1, 5, 1), clip_frames=5)
    assert asked == [[0, 0, 0, 1, 2], [0, 1, 2, 3, 4]]


def test_the_reward_is_one_where_samples_agree_and_falls_with_their_variance(steered):
    steered.ensemble = 2
    samples = iter(torch.tensor([[0.3, 0.0], [0.3, 0.5]]).view(2, 2, 1, 1, 1, 1))
    steered.rollout = lambda *_: next(samples)
    assert steered.reward(None, None, 5).tolist() == pytest.approx([1, math.exp(-0.5)])
