"""Kills a run at random times, some of them during a save, and checks that it ends as a straight run does.

python scripts/soak.py [--kills 50] [--seed 0]
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.lab import Lab, wait_until

# Wide enough for a save to take a while, with loader workers, validation and a stage after training.
SETTINGS = ("model.width=20000", "data.num_workers=2", "data.size=40", "checkpoint.every=3", "stages=[fit,test]")
MONITOR = ("checkpoint.monitor=val/loss", "ema.decay=0.9", "loggers=[csv]")
STEPS_PER_KILL = 10


def files_in(folder):
    names = (path.relative_to(folder) for path in folder.rglob("*"))
    return {name.as_posix() for name in names if name.parts[0] != "logs"}


def newest_step(checkpoints):
    return max((int(path.stem[5:]) for path in checkpoints.glob("step-*.ckpt")), default=0)


def kill_once(lab, command, chance):
    """Returns whether a checkpoint was half written."""
    checkpoints = lab.folder / "killed" / "checkpoints"
    target = newest_step(checkpoints) + chance.randint(0, 5)
    launch = lab.start(*command)
    moment = chance.choice(["start", "training", "training", "save", "save"])
    if moment != "start":
        wait_until(lambda: "saves every" in launch.output and newest_step(checkpoints) >= target)
    time.sleep(chance.uniform(0, 0.15))
    if moment == "save":
        wait_until(lambda: any(checkpoints.glob(".step-*")))
    launch.kill()
    launch.finish(-9)
    return any(checkpoints.glob(f".step-*.{launch.pid}.*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        lab = Lab(Path(scratch))
        length = f"trainer.max_steps={options.kills * STEPS_PER_KILL}", "trainer.max_epochs=-1"
        command = "train", "train.yaml", *SETTINGS, *MONITOR, *length, "--run-dir"
        try:
            undisturbed = lab.start(*command, "straight")
            during_saves = sum(kill_once(lab, (*command, "killed"), chance) for _ in range(options.kills))
            lab.run(*command, "killed")
            undisturbed.finish()
        finally:
            lab.close()
        lab.assert_same("straight", "killed")
        straight, killed = lab.folder / "straight", lab.folder / "killed"
        assert files_in(killed) == files_in(straight), files_in(killed) ^ files_in(straight)
        launches = json.loads((killed / "run.json").read_text())["launches"]
        assert not any(launch["caveats"] for launch in launches)
        starts = {launch["first_step"] for launch in launches}
        assert len(starts) > options.kills / 4, "too few launches got as far as a checkpoint"
    print(f"{options.kills} kills, {during_saves} of them with a checkpoint half written.")
    print(f"It resumed from {len(starts) - 1} different steps, and ended identical, with no stray file.")


if __name__ == "__main__":
    main()
