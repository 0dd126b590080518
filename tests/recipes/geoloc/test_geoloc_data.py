import numpy as np
import pytest
import torch

from unpause import Refused
from unpause.recipes.geoloc import maps, sphere
from unpause.recipes.geoloc.data import Embeddings, Towns, read_towns
from unpause.recipes.geoloc.model import Geolocator
from unpause.recipes.geoloc.network import NameEncoder


def test_no_name_is_in_two_splits():
    towns = Towns()
    towns.setup("fit")
    names = read_towns()[0]
    train, val, test = ({names[index].lower() for index in split.indices} for split in towns.splits.values())
    assert len(train) > len(test) > len(val) > 500
    assert not (train & val or train & test or val & test)


def test_towns_fall_on_the_land_of_the_map():
    pixels = maps.project(read_towns()[1][::50]).astype(int)
    at_sea = [maps.empty_world().getpixel((x, y)) == maps.empty_world().getpixel((0, 0)) for x, y in pixels.tolist()]
    assert np.mean(at_sea) < 0.1  # ports


@pytest.mark.parametrize("name", ["", "東京", "a" * 500, "two\nlines", "🙂"])
def test_any_text_can_be_placed_and_drawn(name):
    clouds = Geolocator(width=8, depth=1, sampling_steps=1).eval().clouds([name], count=5)
    torch.testing.assert_close(clouds.norm(dim=-1), torch.ones(1, 5))
    assert maps.draw_guesses([name], clouds).size == (1400, 720)


def test_name_means_the_same_in_any_case_unicode_form_and_batch():
    encoder = NameEncoder(8, 512).eval()
    together = encoder(["São Tomé", "SA\u0303O TOME\u0301", "Sao Tome"])
    assert torch.equal(together[0], together[1])
    assert not torch.equal(together[0], together[2])
    assert torch.equal(encoder(["Sao Tome"])[0], together[2])


def arrays(count=300, **changes):
    rng = np.random.default_rng(0)
    good = {"embeddings": rng.normal(size=(count, 4)), "latitude": rng.uniform(-80, 80, count)}
    return {**good, "longitude": rng.uniform(-180, 180, count), **changes}


def test_embeddings_keep_their_places(tmp_path):
    given = arrays()
    np.savez(tmp_path / "photos.npz", **given)
    split = Embeddings(str(tmp_path / "photos.npz")).splits["test"]
    (embedding, place), index = split[0], split.indices[0]
    assert embedding.tolist() == pytest.approx(given["embeddings"][index])
    assert sphere.to_degrees(place).tolist() == pytest.approx(
        [given["latitude"][index], given["longitude"][index]], abs=1e-3
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"embeddings": np.zeros((3, 4))}, "latitude is not a file in the archive"),
        (arrays(latitude=np.zeros(7)), "must each hold 300 numbers"),
        (arrays(latitude=np.full(300, 120.0)), "swapped"),
        (arrays(longitude=np.full(300, np.nan)), "longitude holds a NaN"),
        (arrays(embeddings=np.zeros(300)), r"shape \(300,\)"),
        (arrays(embeddings=np.full((300, 4), None)), "Cannot read"),
        (arrays(count=2), "too few"),
        (b"latitude,longitude\n", "numpy.savez"),
        (None, "No such file"),
    ],
)
def test_bad_file_of_embeddings_is_refused_by_name(tmp_path, content, message):
    path = tmp_path / "photos.npz"
    if isinstance(content, dict):
        np.savez(path, **content)
    elif content:
        path.write_bytes(content)
    with pytest.raises(Refused, match=message) as refusal:
        Embeddings(str(path))
    assert str(path) in str(refusal.value)


def test_name_that_yaml_read_as_no_text_is_refused():
    with pytest.raises(Refused, match="Quote it"):
        Towns(names=["Oslo", False])
