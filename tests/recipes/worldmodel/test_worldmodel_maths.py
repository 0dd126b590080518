import math

import pytest
import torch
from torch.nn import functional as F

from unpause.recipes.worldmodel.autoencoder import Autoencoder
from unpause.recipes.worldmodel.model import point_on_flow
from unpause.recipes.worldmodel.quantizer import CodebookUsage, Quantizer, entropy_loss
from unpause.recipes.worldmodel.tokenizer import gradient_ratio, hinge_loss
from unpause.recipes.worldmodel.transformer import TYPICAL_CHANGE, FlowTransformer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_nearest_code_is_taken_and_the_gradient_passes_through():
    quantizer = Quantizer(codes=16, channels=3)
    latents = F.normalize(torch.randn(5, 3, 1, 1), dim=1).requires_grad_()
    result = quantizer(latents)
    distances, nearest = torch.cdist(latents.flatten(1), quantizer.codebook).min(1)
    assert torch.equal(result.codes.flatten(), nearest)
    torch.testing.assert_close(result.latents.flatten(1), quantizer.codebook[nearest])
    torch.testing.assert_close(result.commitment, 1.25 * distances.square().mean() / 3)
    assert torch.equal(torch.autograd.grad(result.latents.sum(), latents)[0], torch.ones_like(latents))


@pytest.mark.parametrize(
    ("logits", "expected"),
    [(100 * torch.eye(4), -math.log(4)), (100 * torch.eye(4)[[0, 0]], 0), (torch.zeros(3, 4), 0)],
    ids=["sure and spread", "collapsed", "unsure"],
)
def test_the_entropy_loss_has_its_closed_forms(logits, expected):
    assert entropy_loss(logits).item() == pytest.approx(expected, abs=1e-6)


def test_codebook_usage_comes_from_summed_counts():
    one, other = CodebookUsage(branches=1, codes=8), CodebookUsage(branches=1, codes=8)
    one.update(torch.tensor([[0, 0, 1, 1]]))
    other.update(torch.tensor([[2, 2, 3, 3]]))
    one.merge_state(other)
    assert {k: v.item() for k, v in one.compute().items()} == pytest.approx(
        {"codebook_usage": 0.5, "codebook_perplexity": 4}
    )


def test_each_branch_gives_unit_vectors():
    latents = Autoencoder(patch=4, channels=3, codes=4, width=8, depth=2).encode(torch.randn(2, 3, 8, 12))
    torch.testing.assert_close(latents.unflatten(1, (2, 3)).norm(dim=2), torch.ones(2, 2, 2, 3))


def test_the_hinge_loss_ignores_scores_beyond_the_margin():
    assert hinge_loss(torch.tensor([3.0, 0.0]), torch.tensor([-2.0, 1.0])).item() == (0.5 + 1) / 2


def test_the_adversarial_weight_evens_out_two_gradients():
    weight = torch.ones(4, requires_grad=True)
    assert gradient_ratio(6 * weight.sum(), 2 * weight.sum(), weight).item() == pytest.approx(3, abs=1e-3)


def test_following_the_velocity_leads_back_to_the_data():
    data, noise, time = torch.randn(3, 2, 2, 2), torch.randn(3, 2, 2, 2), torch.tensor([0, 0.3, 1])
    point, velocity = point_on_flow(data, noise, time)
    torch.testing.assert_close(point[2], noise[2])
    torch.testing.assert_close(point + time.view(-1, 1, 1, 1) * velocity, data, atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_untrained_flow_carries_noise_to_a_gaussian_about_the_last_frame():
    network = FlowTransformer(channels=2, context=2, width=8, depth=0, heads=1)
    context, noise = torch.randn(1, 2, 2, 3, 3), torch.randn(1, 2, 3, 3)
    point = noise
    for step in range(200):
        point = point + network(point, context, torch.tensor([1 - step / 200])) / 200
    torch.testing.assert_close(point, context[:, -1] + TYPICAL_CHANGE * noise, atol=0.02, rtol=0)
