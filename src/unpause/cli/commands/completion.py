"""Print a script that completes commands, options and recipes in your shell.

examples:
  eval "$(unpause completion bash)"         for this shell
  unpause completion bash > FILE            then `source` it in ~/.bashrc
  eval "$(unpause completion zsh)"          after compinit
  unpause completion fish > ~/.config/fish/completions/unpause.fish
"""

import argparse
import re
from collections.abc import Iterator

_PATHS = {"RUN", "ROOT", "DIR", "FILE", "A", "B"}

# Bash splits words at a colon, and replaces only what follows it.
_BASH = """\
_unpause_named() {
  local typed="$1" kind= name
  if [[ $typed == : ]]; then kind="${COMP_WORDS[COMP_CWORD-1]}:" typed=
  elif [[ ${COMP_WORDS[COMP_CWORD-1]} == : ]]; then kind="${COMP_WORDS[COMP_CWORD-2]}:"
  fi
  local names=($(compgen -W "NAMES" -- "$kind$typed"))
  for name in "${names[@]}"; do echo "${name#"$kind"}"; done
  if [[ ${#names[@]} -gt 0 && -z $kind ]]; then compgen -f -- "$typed"; fi
}"""
_ZSH = "_unpause_named() { compadd NAMES; _files; }"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish"], help="the shell that will run the script")


def run(arguments: argparse.Namespace) -> int:
    import shtab

    from unpause.cli.main import build_parser
    from unpause.config.sources import preset_files, recipe_files

    names = " ".join([*(f"recipe:{name}" for name in recipe_files()), *(f"preset:{name}" for name in preset_files())])
    configs = {"bash": "_unpause_named", "zsh": "_unpause_named", "fish": f"{names} {shtab.FILE['fish']}"}
    parser = build_parser()
    for action in _actions(parser):
        placeholder = str(action.metavar or action.dest.upper())
        if placeholder.startswith(("CONFIG", "recipe:")):
            action.complete = configs  # type: ignore[attr-defined]
            action.metavar = "CONFIG"  # A colon would end the field in zsh.
        elif placeholder in _PATHS:
            action.complete = shtab.FILE  # type: ignore[attr-defined]
    preamble = {"bash": _BASH, "zsh": _ZSH}.get(arguments.shell, "").replace("NAMES", names)
    script = shtab.complete(parser, arguments.shell, preamble=preamble)
    if arguments.shell == "bash":
        script += "\ncompopt -o default unpause"  # Files, where nothing else matches.
    elif arguments.shell == "zsh":
        script = re.sub(r'"\(\*\)::?', '"*:', script)  # shtab's form completes only the first of many arguments.
    print(script)
    return 0


def _actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:  # argparse has no public list of them.
        yield action
        for command in action.choices.values() if isinstance(action.choices, dict) else ():
            if isinstance(command, argparse.ArgumentParser):
                yield from _actions(command)
