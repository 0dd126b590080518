import math

import pytest
import torch
from torch.nn import functional as F

from unpause.recipes.orbis.autoencoder import Autoencoder
from unpause.recipes.orbis.model import WorldModel, point_on_flow
from unpause.recipes.orbis.quantizer import CodebookUsage, Quantizer, entropy_loss
from unpause.recipes.orbis.tokenizer import gradient_ratio, hinge_loss
from unpause.recipes.orbis.transformer import WorldTransformer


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


def test_the_flow_runs_straight_from_the_data_to_the_noise():
    data, noise = torch.randn(2, 3, 2, 2, 2)
    expected = torch.stack([data[0], (data[1] + noise[1]) / 2, noise[2]])
    torch.testing.assert_close(point_on_flow(data, noise, torch.tensor([0, 0.5, 1])), expected, atol=1e-4, rtol=0)


def test_sampling_with_the_ideal_estimate_of_a_gaussian_returns_the_noise():
    model, context = WorldModel("absent", sampling_steps=1000), torch.zeros(2, 3, 16, 2, 2)
    model.network.forward = lambda noisy, _, time, __: (
        noisy * ((1 - time) / (time**2 + (1 - time) ** 2)).view(2, 3, 1, 1, 1)
    )
    torch.manual_seed(1)
    noise = torch.randn(2, 16, 2, 2)
    torch.manual_seed(1)
    torch.testing.assert_close(model.sample(context, torch.ones(2)), noise, rtol=0.02, atol=0)


def test_a_frames_estimate_heeds_all_earlier_frames_and_the_rate_but_nothing_later():
    network = WorldTransformer(channels=2, context=5, width=8, depth=1, heads=2)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    noisy, context = (torch.randn(1, 5, 2, 9, 9, requires_grad=True) for _ in range(2))
    rate = torch.tensor([5.0], requires_grad=True)
    network(noisy, context, torch.rand(1, 5), rate)[0, 3, :, 0, 0].sum().backward()
    for latents in noisy, context:
        assert latents.grad[0].flatten(1).any(1).tolist() == [True, True, True, True, False]
    assert rate.grad.any() and context.grad[0, 3, :, 8, 8].any()
