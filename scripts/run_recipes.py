"""Train recipes in full, and check each one's scores against its targets.

    python scripts/run_recipes.py                     # all of them, on seed 23
    python scripts/run_recipes.py regbench tryon --seed 23 1

A recipe's earlier stages run first. Type the command again to continue after an interruption; runs that have
finished are only checked, unless --fresh is given.

A score must beat its strongest untrained baseline. Those that docs/recipes.md lists as losing are marked MISSED, which
is no failure.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

Scores = dict[str, float]
Target = Callable[[Scores], tuple[bool, str]]
"""Whether it is met, and the comparison in words."""
LOWER_IS_BETTER = ("tvd", "pixels_off")


def at_least(name: str, floor: float) -> Target:
    return lambda scores: (scores[name] >= floor, f"{name} {scores[name]:.5g} >= {floor}")


def near(name: str, value: float, tolerance: float) -> Target:
    return lambda scores: (
        abs(scores[name] - value) <= tolerance,
        f"{name} {scores[name]:.5g} = {value} +- {tolerance}",
    )


def above(name: str, other: str) -> Target:
    return lambda scores: (scores[name] > scores[other], f"{name} {scores[name]:.5g} > {other} {scores[other]:.5g}")


def beats_untrained(name: str) -> Target:
    other = f"{name.removesuffix('_consensus')}_untrained"
    return above(other, name) if name in LOWER_IS_BETTER else above(name, other)


@dataclass
class Recipe:
    targets: list[Target]
    needs: dict[str, str] = field(default_factory=dict)
    """A config key, and the recipe whose run it names."""
    aims: list[Target] = field(default_factory=list)
    """Those that it is known to miss."""


RECIPES = {
    "geoloc": Recipe(
        [at_least("geoscore", 1500), above("geoscore", "geoscore_constant")],
        aims=[beats_untrained("geoscore_consensus")],
    ),
    "geoloc-long": Recipe([at_least("geoscore_consensus", 1918)], aims=[beats_untrained("geoscore_consensus")]),
    "regbench": Recipe(
        [
            near("ngram3_accuracy", 0.932, 0.01),
            near("ngram3_tvd", 0.260, 0.015),
            at_least("accuracy", 0.948),  # a 4-gram's
            above("accuracy", "ngram3_accuracy"),
            beats_untrained("tvd"),
        ],
        aims=[beats_untrained("accuracy")],
    ),
    "tokenizer": Recipe([beats_untrained("psnr")]),
    "worldmodel": Recipe(
        [*map(beats_untrained, ("next_frame_psnr", "psnr")), above("rollout_psnr", "rollout_psnr_copy_last")],
        {"model.tokenizer": "tokenizer"},
        aims=[beats_untrained("rollout_psnr")],
    ),
    "video": Recipe([beats_untrained("denoising_psnr")]),
    "video-conditioned": Recipe([beats_untrained("psnr")], {"init.from": "video"}),
    "video-actions": Recipe(
        [beats_untrained("psnr"), above("psnr", "psnr_shuffled_actions"), above("reward", "reward_wild_actions")],
        {"init.from": "video-conditioned"},
    ),
    "warp": Recipe([*map(beats_untrained, ("ssim", "pixels_off"))]),
    "tryon": Recipe([*map(beats_untrained, ("ssim", "psnr")), above("ssim", "ssim_paste")], {"model.warp": "warp"}),
}


def with_earlier_stages(names: list[str]) -> list[str]:
    ordered = []
    for name in names:
        ordered += [*with_earlier_stages(list(RECIPES[name].needs.values())), name]
    return list(dict.fromkeys(ordered))


def cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def read_test_scores(folder: Path) -> Scores:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {key.removeprefix("test/"): value for row in rows for key, value in row.items() if key.startswith("test/")}


def train_and_check(name: str, seed: int, root: Path, fresh: bool) -> list[tuple[str, str]]:
    folder = root / f"{name}-seed{seed}"
    earlier = [f"{key}={root / f'{stage}-seed{seed}'}" for key, stage in RECIPES[name].needs.items()]
    arguments = [f"recipe:{name}", f"seed={seed}", *earlier, "--run-dir", str(folder), *["--fresh"] * fresh]
    started = cpu_seconds()
    status = subprocess.run([sys.executable, "-m", "unpause", "train", *arguments]).returncode
    if status != 0:
        return [("FAILED", f"unpause train exited with {status}")]
    scores = read_test_scores(folder)
    targets, aims = ([one(scores) for one in some] for some in (RECIPES[name].targets, RECIPES[name].aims))
    return [
        ("ok", f"{cpu_seconds() - started:.0f} CPU-seconds"),
        *(("ok" if met else "FAILED", words) for met, words in targets),
        *(("ok" if met else "MISSED", words) for met, words in aims),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=", ".join(RECIPES))
    parser.add_argument("--seed", type=int, nargs="+", default=[23])
    parser.add_argument("--root", type=Path, default=Path("runs/recipes"), help="where the runs go (%(default)s)")
    parser.add_argument("--fresh", action="store_true", help="move earlier runs aside and train again")
    arguments = parser.parse_args()
    if unknown := set(arguments.recipes) - set(RECIPES):
        parser.error(f"unknown recipe {', '.join(sorted(unknown))}. The recipes are {', '.join(RECIPES)}")

    results = [
        (verdict, f"{name}, seed {seed}: {words}")
        for seed in arguments.seed
        for name in with_earlier_stages(arguments.recipes or list(RECIPES))
        for verdict, words in train_and_check(name, seed, arguments.root, arguments.fresh)
    ]
    print()
    for verdict, line in results:
        print(f"{verdict:6} {line}")
    return 1 if any(verdict == "FAILED" for verdict, _ in results) else 0


if __name__ == "__main__":
    sys.exit(main())
