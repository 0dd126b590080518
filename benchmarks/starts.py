"""How long until something happens: a first step, or a command's answer."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from looking import write_run
from table import Row, ratios
from turns import Trainee, config_for

_BATCH_SIZE = 250
_LATE_STEP = 3960
"""Of the 4,000 in an epoch."""


def _first_step_seconds(config, folder):
    began = time.perf_counter()
    trainee = Trainee("unpause", config, folder)
    try:
        trainee.report()
        return time.perf_counter() - began
    finally:
        trainee.kill()


def resume(device):
    config = config_for("Tiny", checkpoint={"every": _LATE_STEP, "background": False}, batch_size=_BATCH_SIZE)
    with tempfile.TemporaryDirectory() as scratch:
        late = Path(tempfile.mkdtemp(dir=scratch))
        trainee = Trainee("unpause", config, late)
        try:
            trainee.report()
            trainee.train(_LATE_STEP + 1)
        finally:
            trainee.kill()
        fresh, resumed = [], []
        for _ in range(3):
            fresh.append(_first_step_seconds(config, Path(tempfile.mkdtemp(dir=scratch))))
            resumed.append(_first_step_seconds(config, late))
            if f"step {_LATE_STEP}: exact" not in (output := (late / "output.txt").read_text()):
                sys.exit(f"The run did not resume exactly:\n{output}")
    yield Row("Launch to first step, late in 1,000,000 samples / fresh", ratios(resumed, fresh), 1.2)
    yield Row("  fresh, s", fresh)


def _command_seconds(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def commands(device):
    with tempfile.TemporaryDirectory() as scratch:
        run = write_run(Path(scratch) / "run", rows=1000)
        lines = {"--help": [], "config": ["recipe:geoloc"], "ls": [scratch], "show": [run]}
        peer, seconds = [], {command: [] for command in lines}
        for _ in range(3):
            peer.append(_command_seconds("-c", "import torch"))
            for command, arguments in lines.items():
                seconds[command].append(_command_seconds("-m", "unpause", command, *arguments))
    for command in lines:
        yield Row(f"unpause {command} / import torch", ratios(seconds[command], peer), 0.25)
    yield Row("  import torch, s", peer)
