"""The arguments that the commands which take a config share."""

import argparse

from unpause.config.request import Destination, Request


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="*",
        metavar="CONFIG | KEY=VALUE",
        help="YAML files, recipe:NAME or preset:NAME, merged from left to right; then overrides such as seed=1",
    )
    folder = parser.add_argument_group("the run folder (by default runs/, the config's name and a hash of it)")
    folder.add_argument("--run-dir", metavar="DIR", help="use this folder")
    folder.add_argument("-n", "--name", help="use runs/NAME")
    folder.add_argument("-r", "--resume", metavar="RUN", help="continue this run or checkpoint; needs no CONFIG")
    parser.add_argument("-d", "--debug", action="store_true", help="open the debugger on an error")


def read_request(arguments: argparse.Namespace) -> Request:
    from pathlib import Path

    from unpause.config.load import load_config, load_stored
    from unpause.config.sources import is_override
    from unpause.runs.folder import find_run

    if arguments.resume and all(map(is_override, arguments.config)):
        path = Path(arguments.resume)
        run = find_run(str(path.parent.parent) if path.suffix == ".ckpt" else arguments.resume)
        loaded = load_stored(run.resolved, arguments.config)
    else:
        loaded = load_config(arguments.config)
    destination = Destination(arguments.run_dir, arguments.name, arguments.resume)
    return Request(loaded, destination, debug=arguments.debug, command=("unpause", *arguments.argv))
