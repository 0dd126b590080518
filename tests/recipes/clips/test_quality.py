import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from unpause.recipes.clips.quality import psnr, ssim


@pytest.fixture
def clips():
    generator = torch.Generator().manual_seed(0)
    truth = torch.rand(2, 3, 3, 12, 17, generator=generator) * 2 - 1
    return (0.7 * truth + 0.2 * torch.randn(truth.shape, generator=generator)).clamp(-1, 1), truth


def test_psnr_equals_scikit_images(clips):
    expected = [peak_signal_noise_ratio(t.numpy(), g.numpy(), data_range=2) for g, t in zip(*clips, strict=True)]
    assert psnr(*clips).tolist() == pytest.approx(expected, abs=1e-4)


def test_ssim_equals_scikit_images(clips):
    planes = [(side.flatten(1, 2).double().numpy() + 1) / 2 for side in clips]
    expected = [structural_similarity(g, t, data_range=1, channel_axis=0) for g, t in zip(*planes, strict=True)]
    assert ssim(*clips).tolist() == pytest.approx(expected, abs=1e-5)


def test_a_perfect_copy_has_a_finite_psnr(clips):
    assert psnr(clips[1], clips[1]).tolist() == pytest.approx([100, 100])
