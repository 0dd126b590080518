"""Score a run's checkpoint on the test data.

The results are printed, and stored under the run's evaluations/. Nothing else in the
run changes, so it may still be training.

examples:
  unpause test runs/first
  unpause test runs/first --checkpoint 5000 --ema data.batch_size=8
"""

import argparse

from unpause.cli.evaluation_options import add_evaluation_arguments, run_evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_evaluation_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    return run_evaluation("test", arguments)
