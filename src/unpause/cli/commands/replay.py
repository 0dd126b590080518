"""Run one past step again, and look inside it.

Restores the nearest earlier checkpoint in a scratch folder and trains up to the step. It
prints the step's loss, whether that equals the recorded one, the gradient norm of each
layer and the first tensor that is not finite. The run's folder is never changed.

examples:
  unpause replay runs/baseline --step 18402
  unpause replay baseline --step 18402 --dump batch.pt
  unpause replay baseline --step 18402 --pdb data.num_workers=0
"""

import argparse
from pathlib import Path

from unpause.errors import Refused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run's folder, or its name under runs/")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for this replay, such as a path that moved")
    parser.add_argument("--step", metavar="N", type=int, required=True, help="the Nth update, counted from 1")
    parser.add_argument("--dump", metavar="FILE", type=Path, help="save the step's batches and sample indices")
    parser.add_argument("--pdb", action="store_true", help="open the debugger just before the step")


def run(arguments: argparse.Namespace) -> int:
    from unpause.config.sources import is_override
    from unpause.runs.folder import find_run
    from unpause.workflows.replay.runs import replay

    if stray := [word for word in arguments.overrides if not is_override(word)]:
        raise Refused(f"unexpected argument {stray[0]}. A replay takes one run, and overrides as KEY=VALUE.")
    dump = arguments.dump and arguments.dump.expanduser()
    replay(find_run(arguments.folder), arguments.step, arguments.overrides, dump, arguments.pdb)
    return 0
