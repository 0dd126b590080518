"""Real webdataset and Hugging Face datasets streams, on local files."""

import json
import re

import pytest
import torch
import webdataset
from support.loader_kinds import Data, Learner, sample, stateful
from support.sweep import assert_exact_from_every_save_point
from torch.utils.data import DataLoader, default_collate


def augment(record):
    return sample(record["cls"])


def collate(records):
    return default_collate(list(map(augment, records)))


def stack(records):
    return torch.tensor([[record["cls"]] * 3 for record in records])


@pytest.fixture
def shards(tmp_path):
    paths = [str(tmp_path / f"{number}.tar") for number in range(4)]
    for number, path in enumerate(paths):
        with webdataset.TarWriter(path) as writer:
            for index in range(3 * number, 3 * number + 3):
                writer.write({"__key__": str(index), "cls": index})
    return paths


def shuffled(shards):
    return webdataset.WebDataset(shards, shardshuffle=4).shuffle(5).decode().map(augment)


def resampled(shards):
    samples = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).decode().map(augment)
    return webdataset.WebLoader(samples, batch_size=3, num_workers=2).with_epoch(4)


@pytest.mark.parametrize(
    "make",
    [
        lambda shards: DataLoader(shuffled(shards), 3),
        pytest.param(lambda shards: DataLoader(shuffled(shards), 3, num_workers=2), marks=pytest.mark.slow),
        pytest.param(resampled, marks=pytest.mark.slow),
    ],
    ids=["main process", "workers", "resampled"],
)
def test_webdataset_resumes_exactly(tmp_path, shards, make):
    assert_exact_from_every_save_point(tmp_path, Learner, lambda: Data(lambda: make(shards)))


class TellsEpoch(Learner):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)


@pytest.mark.parametrize(
    ("make", "is_replayed"),
    [
        (lambda stream: DataLoader(stream.shuffle(1, buffer_size=4), 3, collate_fn=collate), True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (
                    lambda stream: DataLoader(stream.shuffle(1, buffer_size=4), 3, collate_fn=collate, num_workers=2),
                    True,
                ),
                (lambda stream: stateful(stream, collate_fn=collate), False),
                (lambda stream: stateful(stream.map(lambda row: row), collate_fn=stack, num_workers=2), False),
                (lambda stream: stateful(stream.shuffle(1, buffer_size=4), collate_fn=collate), None),
                (lambda stream: stateful(stream.shuffle(1, buffer_size=4), collate_fn=stack, num_workers=2), None),
            ]
        ),
    ],
    ids=[
        "main process",
        "workers",
        "own state",
        "own state in workers",
        "buffer left out",
        "workers' buffers left out",
    ],
)
def test_hugging_face_stream_resumes_exactly(tmp_path, capsys, monkeypatch, make, is_replayed):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    files = [tmp_path / f"{number}.jsonl" for number in range(4)]
    for number, path in enumerate(files):
        path.write_text("".join(json.dumps({"cls": 3 * number + index}) + "\n" for index in range(3)))

    def loader():
        cache = str(tmp_path / "cache")
        return make(
            datasets.load_dataset(
                "json", data_files=list(map(str, files)), split="train", streaming=True, cache_dir=cache
            )
        )

    assert_exact_from_every_save_point(tmp_path, TellsEpoch, lambda: Data(loader))
    # Until each worker has given a batch, there is no state to check, so those few are always replayed.
    replayed = map(int, re.findall(r"Replaying (\d+)", capsys.readouterr().out))
    assert is_replayed in (None, max(replayed, default=0) > loader().num_workers)
