import sys

import av
import numpy as np
import pytest
from PIL import Image

from unpause import Refused
from unpause.recipes.clips.files import open_frames
from unpause.recipes.clips.videos import VideoData


def write_frames(folder, greys, size=(20, 12)):
    folder.mkdir(parents=True, exist_ok=True)
    for number, grey in enumerate(greys):
        Image.new("L", size, grey).save(folder / f"frame{number}.png")


def write_mp4(path, greys):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("mpeg4", rate=10, width=32, height=16)
        for grey in greys:
            video.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 16), (grey,) * 3))))
        video.mux(stream.encode())


def load(folder, **settings):
    data = VideoData(**{"size": 8, "frames": 2, "batch_size": 2, "folder": str(folder)} | settings)
    data.setup("fit")
    return data


def greys(data, split):
    return [((clip["frames"].mean((1, 2, 3)) + 1) * 127.5).round().tolist() for clip in data.splits[split]]


def test_one_video_is_read_in_counting_order_and_its_end_is_held_out(tmp_path):
    write_frames(tmp_path, range(12))
    data = load(tmp_path)
    assert greys(data, "train") == [[n, n + 1] for n in range(7)]
    assert (greys(data, "val"), greys(data, "test")) == ([[8, 9]], [[10, 11]])


def test_videos_of_any_kind_and_size_are_held_out_whole(tmp_path):
    write_frames(tmp_path / "a", [10, 20, 30], size=(9, 33))
    write_mp4(tmp_path / "b.MP4", [100, 150])
    first, second = (Image.new("L", (8, 8), grey) for grey in (200, 250))
    first.save(tmp_path / "c.gif", save_all=True, append_images=[second])
    (tmp_path / "notes.txt").write_text("not a video")
    (tmp_path / "._b.mp4").write_text("left by another system")
    data = load(tmp_path, size=[8, 12])
    assert greys(data, "train") == [[10, 20], [20, 30]]
    assert greys(data, "val")[0] == pytest.approx([100, 150], abs=4)
    assert greys(data, "test") == [[200, 250]]
    assert next(iter(data.train_dataloader()))["frames"].shape == (2, 2, 3, 8, 12)


def test_a_video_that_is_stored_on_its_side_is_turned_upright(tmp_path):
    stored = Image.new("RGB", (32, 16))
    stored.paste("white", (16, 0, 32, 16))
    with av.open(str(tmp_path / "phone.mp4"), "w") as video:
        stream = video.add_stream("mpeg4", rate=10, width=32, height=16)
        stream.set_display_rotation(90)  # anticlockwise, so the right half becomes the top
        video.mux([*stream.encode(av.VideoFrame.from_image(stored)), *stream.encode()])
    (frame,) = open_frames(tmp_path / "phone.mp4")
    assert frame.size == (16, 32)
    assert frame.getpixel((8, 4))[0] > 200 > 50 > frame.getpixel((8, 28))[0]


def test_the_stride_thins_frames_and_actions_alike(tmp_path):
    write_frames(tmp_path / "drive.1", range(12))
    np.savetxt(tmp_path / "drive.1.csv", [[n, -n] for n in range(12)], fmt='"%d"', delimiter=",", encoding="utf-8-sig")
    data = load(tmp_path, stride=2, action_size=2)
    assert greys(data, "test") == [[8, 10]]
    assert data.splits["test"][0]["action"].tolist() == [[8, -8], [10, -10]]


@pytest.mark.parametrize(("wanted", "frames"), [(3, 3), (19, 4)])
def test_held_out_clips_are_as_long_as_asked_where_the_video_allows(tmp_path, wanted, frames):
    write_frames(tmp_path, range(12))
    data = load(tmp_path, held_out_frames=wanted)
    assert greys(data, "test") == [list(range(12 - frames, 12))]
    assert greys(data, "train")[-1] == [10 - 2 * frames, 11 - 2 * frames]


@pytest.mark.parametrize(
    ("spoil", "settings", "message"),
    [
        (lambda top: (top / "a/frame3.png").write_text("text"), {}, r"frame3\.png cannot be read as a picture"),
        (lambda top: Image.new("L", (5, 6)).save(top / "a/frame3.png"), {}, r"frame3\.png is 5x6, but frame0\.png"),
        (lambda top: Image.new("I;16", (20, 12)).save(top / "a/frame3.png"), {}, r"frame3\.png .*more than 8 bits"),
        (lambda top: (top / "b.mp4").write_text("text"), {}, r"b\.mp4 cannot be read as a video"),
        (lambda top: (top / "b.mkv").touch(), {}, r"b\.mkv cannot be read as a video"),
        (lambda top: write_frames(top / "b", [1]), {}, r"needs 6 frames.*b \(1\)"),
        (lambda top: None, {"action_size": 1}, r"a\.csv cannot be read"),
        (lambda top: (top / "a.csv").write_text("speed\n" + "1\n" * 8), {"action_size": 1}, r"a\.csv cannot be read"),
        (lambda top: (top / "a.csv").write_text("1\n2\n"), {"action_size": 1}, r"a\.csv has 2 lines of 1"),
        (lambda top: (top / "a.csv").write_text("nan\n" * 8), {"action_size": 1}, r"a\.csv holds nan"),
        (lambda top: None, {"limit_gb": 1e-6}, r"a the frames pass 1e-06 GB"),
        (lambda top: None, {"rate": 0}, r"data\.rate must be above 0"),
        (lambda top: None, {"size": [8]}, r"data\.size is \[8\]"),
    ],
)
def test_bad_input_is_refused_by_name(tmp_path, spoil, settings, message):
    write_frames(tmp_path / "a", range(8))
    spoil(tmp_path)
    with pytest.raises(Refused, match=message):
        load(tmp_path, **settings)


def test_a_missing_or_empty_folder_is_refused(tmp_path):
    with pytest.raises(Refused, match="holds no videos"):
        load(tmp_path)
    with pytest.raises(Refused, match="absent cannot be read as a folder"):
        load(tmp_path / "absent")


def test_a_video_without_pyav_says_what_to_install(tmp_path, monkeypatch):
    write_mp4(tmp_path / "a.mp4", range(8))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(Refused, match=r"a\.mp4 needs PyAV"):
        load(tmp_path)
