import pytest
from PIL import Image

from unpause import Refused
from unpause.recipes.clips.videos import VideoData


def request(**settings):
    data = VideoData(size=8, frames=6, batch_size=2, **settings)
    data.setup("predict")
    [batch] = data.predict_dataloader()
    return batch


def test_a_start_is_read_at_the_runs_size_and_stride_without_the_training_data(tmp_path):
    for number in range(5):
        Image.new("L", (30, 20), 255 * (number % 2)).save(tmp_path / f"{number}.png")
    batch = request(start=str(tmp_path), stride=2, folder="gone", action_size=1, action=[3])
    assert batch["frames"].shape == (1, 3, 3, 8, 8) and (batch["frames"] == -1).all()
    assert batch["action"].tolist() == [[[0], *[[3]] * 16]]


def test_the_last_row_of_an_action_holds_to_the_end(tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    batch = request(
        start=str(tmp_path / "a.png"), action_size=2, action=[[1, 0], [0, 1]], past_action=[2, 2], new_frames=3
    )
    assert batch["action"].tolist() == [[[2, 2], [1, 0], [0, 1], [0, 1]]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Add data.start="),
        ({"start": "absent.png"}, "absent.png is not a picture"),
        ({"start": "a.png", "action_size": 2}, r"data.action=\[0.5,0.5\]"),
        ({"action": [1, 0]}, "takes no action"),
        ({"action": [1], "action_size": 2}, "Give 2 numbers"),
        ({"action": "up", "action_size": 2}, "Give 2 numbers"),
        ({"action": [[1, 0], [1]], "action_size": 2}, "Give 2 numbers"),
        ({"action": [], "action_size": 2}, "Give 2 numbers"),
        ({"action": [[1, 0]] * 3, "action_size": 2, "new_frames": 2}, "Add data.new_frames=3"),
        ({"past_action": [1], "action_size": 2}, "one row of 2 numbers"),
        ({"new_frames": 0}, "from 1 to 1000"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(settings, message):
    with pytest.raises(Refused, match=message):
        request(**settings)
