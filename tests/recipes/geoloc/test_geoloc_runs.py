import json

import numpy as np
import pytest
from PIL import Image

import unpause

SMALL = ["model.width=16", "model.depth=1", "model.sampling_steps=2", "trainer.accelerator=cpu"]


def scores(lab, run):
    return {name: value for row in lab.metrics(run) for name, value in row.items()}


def test_demo_trains_scores_draws_and_places_a_typed_name(lab):
    lab.run("train", "recipe:geoloc", *SMALL, "trainer.max_steps=4", "trainer.val_check_interval=4", "--run-dir", "run")
    logged = scores(lab, "run")
    assert logged["test/geoscore_constant"] == pytest.approx(750, abs=30)
    assert logged["test/geoscore_untrained"] > 2200
    assert {"val/geoscore", "test/geoscore", "test/nll", "test/median_km", "test/within_750km"} <= set(logged)
    [picture] = (lab.folder / "run/media/test/map").iterdir()
    with Image.open(picture) as image:
        assert image.size == (1400, 720)

    assert "data.names=" in lab.run("predict", "run", expect=2)
    assert "São Jorge" in lab.run("predict", "run", "data.names=São Jorge", "-o", "placed.jsonl")
    placed = json.loads((lab.folder / "placed.jsonl").read_text())
    assert list(placed) == ["name", "near", "latitude", "longitude", "share_within_750km", "localizability"]
    assert list(lab.folder.glob("run/evaluations/*/media/predict/density.png"))


@pytest.mark.slow
def test_the_long_recipe_trains_and_the_size_of_its_consensus_changes_no_other_score(lab):
    lab.run(
        "train", "recipe:geoloc-long", *SMALL, "trainer.max_steps=2", "stages=fit", "media=null", "--run-dir", "run"
    )
    for guesses in 1, 5:
        lab.run("test", "run", f"model.consensus_guesses={guesses}", "trainer.limit_test_batches=2")
    one, other = (json.loads(path.read_text())["metrics"] for path in lab.folder.glob("run/evaluations/*/results.json"))
    assert [name for name in one if one[name] != other[name]] == ["test/geoscore_consensus"]
    assert unpause.load_weights(lab.folder / "run")["region_loss.classify.weight"].shape == (1024, 48)


@pytest.fixture
def photos(lab):
    """Each embedding tells which of two cities its photo is from."""
    rng = np.random.default_rng(0)
    city = rng.integers(2, size=600)
    latitude, longitude = (np.array([[48.9, 2.4], [-33.9, 151.2]])[city] + rng.normal(size=(600, 2))).T
    np.savez(lab.folder / "photos.npz", embeddings=np.eye(4)[city], latitude=latitude, longitude=longitude)
    return ["recipe:geoloc-embeddings", "data.path=photos.npz", *SMALL, "media=null", "--run-dir", "run"]


@pytest.mark.parametrize("method", ["riemannian", "flow", "diffusion"])
def test_each_method_learns_to_place_a_file_of_embeddings(lab, photos, method):
    settings = ["model.embedding_size=4", "model.learning_rate=0.02", "model.sampling_steps=8", "model.guidance=0"]
    lab.run("train", *photos, *settings, f"model.method={method}", "trainer.max_steps=150", "data.batch_size=64")
    logged = scores(lab, "run")
    assert logged["test/median_km"] < 1500
    assert logged["test/geoscore_consensus"] > logged["test/geoscore_constant"]
    assert ("test/nll" in logged) == (method == "riemannian")

    np.savez(lab.folder / "new.npz", embeddings=np.eye(4)[:2])
    lab.run("predict", "run", "data.unplaced=new.npz", "-o", "placed.jsonl")
    latitudes = [json.loads(line)["latitude"] for line in (lab.folder / "placed.jsonl").read_text().splitlines()]
    assert latitudes == pytest.approx([48.9, -33.9], abs=10)


def test_embeddings_of_another_size_are_refused_with_the_fix(lab, photos):
    assert "model.embedding_size=4" in lab.run("train", *photos, expect=2)
