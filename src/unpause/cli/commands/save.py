"""Ask a live run to write a checkpoint now.

The request is a file in the run's folder, so this works from any host that shares it.
It waits for the answer, which comes at the run's next save point.

example:
  unpause save runs/baseline
"""

import argparse

from unpause import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run's folder or name")


def run(arguments: argparse.Namespace) -> int:
    from unpause.runs.folder import find_run
    from unpause.runs.requests import ask

    folder = find_run(arguments.folder)
    terminal.say(ask(folder, "save"))
    return 0
