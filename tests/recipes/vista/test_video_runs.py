import pytest
import torch
from PIL import Image
from support.lab import Lab

import unpause
from unpause.config.load import load_config
from unpause.recipes.vista.model import VideoDiffusion
from unpause.weights.starting import freeze, load_init

SMALL = ["data.size=8", "data.batch_size=2", "data.val_clips=2", "data.test_clips=2", "model.widths=[8,8]"]
SHORT = ["model.sampling_steps=2", "trainer.max_steps=3", "trainer.val_check_interval=3"]


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    lab, start = Lab(tmp_path_factory.mktemp("video")), []
    for name in "video", "video-conditioned", "video-actions":
        lab.run("train", f"recipe:{name}", *SMALL, *SHORT, *start, "--run-dir", name)
        start = [f"init.from={name}"]
    yield lab
    lab.close()


def at_step_zero(name, earlier):
    config = load_config([f"recipe:{name}", *SMALL, *SHORT, f"init.from={earlier}"]).config
    model = VideoDiffusion(**{key: value for key, value in config.model.items() if key != "_target_"})
    load_init(model, config.init)
    freeze(model, config.init)
    return model


def test_the_embedding_for_clean_frames_starts_as_a_copy(stages):
    network = at_step_zero("video-conditioned", stages.folder / "video").network
    trained = unpause.load_model(stages.folder / "video", ema=True).network
    torch.testing.assert_close(network.embed_given.state_dict(), trained.embed_noise.state_dict(), rtol=0, atol=0)


def test_the_last_stage_starts_as_the_one_before(stages):
    earlier = stages.folder / "video-conditioned"
    inputs = torch.rand(2, 2, 3, 8, 8), torch.rand(2, 6, 2), torch.randn(2, 6, 3, 8, 8), 1
    expected = unpause.load_model(earlier, ema=True).sample(*inputs)
    assert torch.equal(at_step_zero("video-actions", earlier).sample(*inputs), expected)


@pytest.mark.parametrize("ema", [False, True])
def test_frozen_weights_never_move_and_all_adapters_do(stages, ema):
    before = unpause.load_weights(stages.folder / "video-conditioned", ema=True)
    after = unpause.load_weights(stages.folder / "video-actions", ema=ema)
    torch.testing.assert_close({key: after[key] for key in before}, before, rtol=0, atol=0)
    added = {key: value for key, value in after.items() if key not in before}
    assert any("lora_up" in key for key in added)
    assert all(value.any() for value in added.values())


def test_each_stage_is_scored_beside_its_baseline_and_writes_video(stages):
    baselines = {
        "video": "denoising_psnr_linear",
        "video-conditioned": "psnr_copy_last",
        "video-actions": "psnr_shuffled_actions",
    }
    for name, baseline in baselines.items():
        scores, score = stages.metrics(name)[-1], "test/denoising_psnr" if name == "video" else "test/psnr"
        assert f"test/{baseline}" in scores
        assert scores[f"{score}_untrained"] >= scores[f"{score}_shift"]
        assert list(stages.folder.glob(f"{name}/media/test/rollout/*.mp4"))


def test_predict_continues_a_picture_as_the_action_asks(stages):
    Image.linear_gradient("L").save(stages.folder / "mine.png")

    def continued(name, *action):
        stages.run("predict", name, "data.start=mine.png", "data.new_frames=9", *action, "-o", "new.pt")
        result = torch.load(stages.folder / "new.pt")
        assert result["frames"].shape == (1, 9, 3, 8, 8) and (stages.folder / result["file"][0]).exists()
        assert 0 < result["reward"][0] <= 1 if action else "reward" not in result
        return result["frames"]

    continued("video")
    left, right = (continued("video-actions", f"data.action=[[0,1],[{way},0]]") for way in (-1, 1))
    assert not torch.equal(left, right)


@pytest.mark.parametrize("name", ["video-conditioned", "video-actions"])
def test_a_later_stage_without_an_earlier_run_says_what_to_type(lab, name):
    output = lab.run("train", f"recipe:{name}", expect=2)
    assert "unpause train recipe:video -n video\n" in output and "Then add init.from=runs/video" in output
