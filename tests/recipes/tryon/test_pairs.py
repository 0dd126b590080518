import shutil

import pytest
import torch
from PIL import Image

from unpause import Refused
from unpause.recipes.tryon.data import TryOnData


@pytest.fixture
def pairs(tmp_path):
    mask, garment = Image.new("1", (32, 32)), Image.new("RGBA", (64, 64))
    mask.paste(1, (8, 8, 24, 24))
    for kind in "garment", "person", "mask":
        (tmp_path / "pairs" / kind).mkdir(parents=True)
    for number in range(4):
        garment.paste((50 * number, 0, 0, 255), (16, 16, 48, 48))
        garment.save(tmp_path / f"pairs/garment/{number}.png")
        Image.new("RGB", (32, 32), "blue").save(tmp_path / f"pairs/person/{number}.jpg")
        mask.save(tmp_path / f"pairs/mask/{number}.png")
    return tmp_path / "pairs"


def load(folder, **settings):
    data = TryOnData(**{"size": 32, "frames": 1, "batch_size": 2, "folder": str(folder)} | settings)
    data.setup("fit")
    return data


def test_pairs_are_split_by_name_and_the_body_hides_the_garment(pairs):
    data = load(pairs)
    assert [len(data.splits[split]) for split in ("train", "val", "test")] == [2, 1, 1]
    sample = data.splits["test"][0]
    assert (sample["garment"][0, 16, 16] + 1) * 127.5 == pytest.approx(150)
    assert sample["garment_mask"][0, [0, 16], 16].tolist() == [0, 1]
    assert not sample["body"][..., 6:26, 6:26].any()
    assert torch.equal(sample["body"][..., :6, :], sample["person"][..., :6, :])


def test_folders_of_frames_give_clips_with_poses(pairs):
    shutil.copytree(pairs / "person", pairs / "pose")
    for file in [file for kind in ("person", "mask", "pose") for file in (pairs / kind).iterdir()]:
        file.with_suffix("").mkdir()
        for frame in range(3):
            shutil.copy(file, file.with_suffix("") / f"{frame}{file.suffix}")
        file.unlink()
    clips = load(pairs, frames=2).splits["train"]
    assert len(clips) == 4
    assert clips[0]["pose"].shape == (2, 3, 32, 32)
    assert torch.equal(clips[0]["pose"], clips[0]["person"])


@pytest.mark.parametrize(
    ("spoil", "settings", "message"),
    [
        (lambda top: shutil.rmtree(top / "mask"), {}, "has no mask/"),
        (lambda top: (top / "mask/2.png").unlink(), {}, r"2\.png has no partner named 2 in .*mask"),
        (lambda top: (top / "person/1.jpg").write_text("text"), {}, r"1\.jpg cannot be read"),
        (lambda top: Image.new("L", (9, 8)).save(top / "mask/1.png"), {}, r"1\.png is 9x8, but .*1\.jpg is 32x32"),
        (lambda top: shutil.copy(top / "mask/1.png", top / "mask/1.bmp"), {}, r"1\.bmp and .*1\.png have the same"),
        (lambda top: [file.unlink() for file in top.glob("*/[01].*")], {}, "holds 2 pairs"),
        (lambda top: Image.new("L", (32, 32), 1).save(top / "mask/1.png"), {}, r"1\.png is all dark or all light"),
        (lambda top: Image.new("RGBA", (32, 32)).save(top / "mask/1.png"), {}, r"1\.png is all dark or all light"),
        (lambda top: None, {"frames": 3}, r"0\.jpg has 1 of the 3 frames.*data\.frames=1"),
        (lambda top: None, {"limit_gb": 1e-6}, "pass 1e-06 GB"),
    ],
)
def test_bad_pairs_are_refused_by_name(pairs, spoil, settings, message):
    spoil(pairs)
    with pytest.raises(Refused, match=message):
        load(pairs, **settings)


def test_both_stages_train_on_a_folder_of_photos(pairs, lab):
    small = ["data.folder=pairs", "data.frames=1", "trainer.max_steps=2"]
    lab.run("train", "recipe:warp", *small, "--run-dir", "warp")
    lab.run("train", "recipe:tryon", "model.warp=warp", *small, "--run-dir", "tryon")
    assert {"test/ssim", "test/ssim_paste"} <= set(lab.metrics("tryon")[-1])
