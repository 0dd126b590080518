"""Print the resolved config in the native form.

Imports none of your code. The output trains to the same result as its input, so this
also converts a config of another style. What was converted goes to standard error.

examples:
  unpause config train.yaml model.lr=1e-4
  unpause config recipe:geoloc --json
  unpause config preset:vista -b configs/example/nusc_train.yaml > train.yaml
"""

import argparse
import sys

from unpause.cli.config_options import add_config_arguments, read_request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of YAML")
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from unpause.config.interpolation import escaped
    from unpause.config.text import dump_yaml
    from unpause.report.views.as_json import print_json

    loaded = read_request(arguments).loaded
    for note in loaded.notes:
        print(note, file=sys.stderr)
    if resume := loaded.destination.resume:
        print(f"The native form has no key for the checkpoint to continue. Train it with -r {resume}", file=sys.stderr)
    native = loaded.config.plain()
    if arguments.json:
        print_json(native)
    else:
        print(dump_yaml(escaped(native)), end="")
    return 0
