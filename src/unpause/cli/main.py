"""The `unpause` program."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from unpause import __version__, terminal
from unpause.cli import commands
from unpause.errors import EXIT_FAILED, EXIT_REFUSED, Failed, Refused


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="unpause")
    parser.add_argument("--version", action="version", version=f"unpause {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        text = module.__doc__ or ""
        command = subparsers.add_parser(
            found.name,
            help=text.splitlines()[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    arguments.argv = list(sys.argv[1:] if argv is None else argv)
    try:
        return int(arguments.run(arguments))
    except Refused as refusal:
        terminal.error(str(refusal))
        return EXIT_REFUSED
    except Failed as failure:
        terminal.error(str(failure))
        return EXIT_FAILED


def run() -> None:
    sys.exit(main())
