"""Write the outputs of a run's predict_step.

The batches are joined and stored under the run's evaluations/, and the first rows are
printed.

examples:
  unpause predict runs/first
  unpause predict runs/first data.folder=new_images -o labels.jsonl
"""

import argparse

from unpause.cli.evaluation_options import add_evaluation_arguments, run_evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_evaluation_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="also write them here: .pt, or .jsonl with a row per sample"
    )


def run(arguments: argparse.Namespace) -> int:
    return run_evaluation("predict", arguments, arguments.output)
