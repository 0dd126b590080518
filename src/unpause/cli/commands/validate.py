"""Score a run's checkpoint on the validation data.

The results are printed, and stored under the run's evaluations/. Nothing else in the
run changes, so it may still be training.

examples:
  unpause validate runs/first
  unpause validate runs/first --checkpoint last trainer.devices=1
"""

import argparse

from unpause.cli.evaluation_options import add_evaluation_arguments, run_evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_evaluation_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    return run_evaluation("validate", arguments)
