import math

import pytest
import torch

from unpause.recipes.geoloc import sphere


def place(latitude, longitude):
    return sphere.from_degrees(torch.tensor([latitude, longitude], dtype=torch.float64))


def haversine_km(a, b):
    (lat1, lon1), (lat2, lon2) = (map(math.radians, degrees) for degrees in (a, b))
    chord = math.sin((lat2 - lat1) / 2) ** 2 + math.cos(lat1) * math.cos(lat2) * math.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371 * math.asin(math.sqrt(chord))


@pytest.mark.parametrize(
    ("a", "b"),
    [((48.86, 2.35), (51.51, -0.13)), ((0, 179.5), (0, -179.5)), ((90, 0), (-90, 0)), ((10, 20), (10, 20.00001))],
)
def test_distance_is_the_haversine(a, b):
    assert sphere.distance_km(place(*a), place(*b)).item() == pytest.approx(haversine_km(a, b), rel=1e-7)


def test_degrees_survive_the_round_trip():
    assert sphere.to_degrees(place(-33.87, 151.21)).tolist() == pytest.approx([-33.87, 151.21])


def test_scores_of_guesses_at_known_distances():
    km = [0.5, 100, 2000]
    guesses = torch.stack([place(0, math.degrees(distance / 6371)) for distance in km])
    scores = {name: score.item() for name, score in sphere.scores(guesses, place(0, 0)).items()}
    assert scores == pytest.approx(
        {
            "geoscore": sum(5000 * math.exp(-distance / 1492.7) for distance in km) / 3,
            "mean_km": sum(km) / 3,
            "median_km": 100,
            "within_1km": 1 / 3,
            "within_25km": 1 / 3,
            "within_200km": 2 / 3,
            "within_750km": 2 / 3,
            "within_2500km": 1,
        }
    )


def test_best_single_guess_is_the_middle_of_the_largest_cluster():
    places = torch.stack([place(-30, 100), place(-30, 101), place(50, 9), place(50, 10), place(50, 11)])
    assert torch.equal(sphere.best_single_guess(places), place(50, 10))
