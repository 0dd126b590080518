import pytest
import torch
from scipy.interpolate import RBFInterpolator
from torch.nn import functional as F

from unpause.recipes.tryon.figures import Figures
from unpause.recipes.tryon.matcher import Matcher, paste
from unpause.recipes.tryon.model import pyramid_l1
from unpause.recipes.tryon.pose_fit import warp_by_pose
from unpause.recipes.tryon.spline import lattice, spline_grid
from unpause.recipes.tryon.unet import SelfAttention, UNet
from unpause.recipes.tryon.warp import pixels_off, worn_on_white


def figures(loose):
    samples = Figures("test", 2, frames=2, size=(48, 40), loose=loose)
    return torch.utils.data.default_collate([samples[0], samples[1]])


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return figures(loose=True)


def test_the_pose_map_shows_the_warp_of_a_garment_that_clings_and_not_of_a_loose_one():
    clinging, loose = (pixels_off(warp_by_pose(batch).source, batch).mean() for batch in map(figures, (False, True)))
    assert clinging < 0.05 and loose > 0.5


def test_the_spline_equals_scipys():
    offsets = 0.2 * torch.randn(1, 5, 5, 2, generator=torch.Generator().manual_seed(0))
    controls = lattice(5, 5)
    reference = RBFInterpolator(controls, controls + offsets.view(25, 2), kernel="thin_plate_spline")(lattice(9, 7))
    assert spline_grid(offsets, 9, 7).view(-1, 2).numpy() == pytest.approx(reference, abs=1e-5)


def test_a_spline_first_used_in_validation_can_be_trained():
    with torch.inference_mode():
        spline_grid(torch.zeros(1, 3, 3, 2), 11, 13)
    offsets = torch.zeros(1, 3, 3, 2, requires_grad=True)
    spline_grid(offsets, 11, 13).sum().backward()
    assert offsets.grad.sum().item() == pytest.approx(11 * 13 * 2)


def test_the_untrained_warp_leaves_the_garment_as_it_lies(batch):
    warped = Matcher(points=5, width=8, levels=2)(batch)
    torch.testing.assert_close(warped.garment[:, 1], batch["garment"], atol=1e-4, rtol=0)


def test_the_true_source_fetches_the_worn_garment_but_for_its_shading(batch):
    fetched = F.grid_sample(batch["garment"], batch["source"][:, 0], padding_mode="border", align_corners=True)
    inside = (batch["mask"][:, 0] > 0.999).expand_as(fetched)
    shade = (worn_on_white(batch)[:, 0] + 1.01)[inside] / (fetched + 1.01)[inside]
    assert inside.float().mean() > 0.1
    assert 0.64 < shade.min() < shade.max() < 1.05


def test_the_warps_error_is_in_pixels(batch):
    off = batch["source"] + torch.tensor([3 * 2 / 39, 4 * 2 / 47])
    assert pixels_off(off, batch).tolist() == pytest.approx([5, 5], abs=1e-4)


def test_pasting_leaves_no_white_fringe():
    cloth, body, mask = torch.tensor(-0.4), torch.tensor(0.2), torch.tensor([0, 0.25, 1])
    torch.testing.assert_close(paste(mask * cloth + 1 - mask, mask, body), mask * cloth + (1 - mask) * body)


def test_a_steady_error_counts_at_every_scale_and_a_chequered_one_only_at_the_finest():
    zeros, signs = torch.zeros(1, 1, 1, 8, 8), (-1) ** torch.arange(8)
    assert pyramid_l1(zeros + 1, zeros) == 3
    assert pyramid_l1(zeros + signs[:, None] * signs, zeros) == 1


def test_self_attention_starts_as_nothing_and_then_spans_a_clip_but_not_the_batch():
    attention, features = SelfAttention(8), torch.randn(4, 8, 3, 3, requires_grad=True)
    assert torch.equal(attention(features, clips=2), features)
    torch.nn.init.ones_(attention.gain)
    attention(features, clips=2)[0].sum().backward()
    assert features.grad.flatten(1).any(1).tolist() == [True, True, False, False]


def test_the_unet_takes_odd_sizes():
    assert UNet(5, 4, [8, 8, 8, 8])(torch.randn(2, 3, 5, 21, 18)).shape == (2, 3, 4, 21, 18)
