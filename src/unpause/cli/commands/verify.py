"""Check that a model resumes exactly.

Trains a few steps straight through, and again with two pauses and a kill -9, in real
processes and a scratch folder. It prints "exact", or the first step and tensor that
differ and the likely cause. Long epochs are cut short; your runs and loggers are not touched.

examples:
  unpause verify train.yaml
  unpause verify train.yaml trainer.devices=2 --steps 100

exit codes: 0 exact, 1 a difference or a run that failed, 2 a config that is refused
"""

import argparse

from unpause.cli.config_options import add_config_arguments, read_request
from unpause.errors import EXIT_FAILED, Refused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--steps", metavar="N", type=int, default=15, help="the length of each run (default: 15)")


def run(arguments: argparse.Namespace) -> int:
    from unpause.workflows.verify.runs import verify

    if arguments.steps < 2:
        raise Refused(f"--steps {arguments.steps} leaves no room for an interruption. Give 2 or more.")
    if arguments.debug:
        raise Refused("verify has no debugger. Use `unpause train --debug`.")
    return 0 if verify(read_request(arguments), arguments.steps) else EXIT_FAILED
