"""Write a small project to edit.

It is a copy of a recipe's config, code and data, and trains as it is. Nothing that exists is overwritten.

examples:
  unpause new my-project
  unpause new my-project --from recipe:geoloc
"""

import argparse
import os
import re
import shlex
from pathlib import Path

from unpause import terminal
from unpause.config.sources import recipe_files
from unpause.errors import Refused

CONFIG = "train.yaml"
RECIPE_MODULE = re.compile(r"\bunpause\.recipes\.(\w+(?:\.\w+)?)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="where to write the project")
    parser.add_argument(
        "--from",
        dest="recipe",
        metavar="recipe:NAME",
        default="recipe:starter",
        help="the recipe to copy (default: %(default)s, a small classifier)",
    )


def run(arguments: argparse.Namespace) -> int:
    recipes = recipe_files()
    name = arguments.recipe.removeprefix("recipe:")
    if name not in recipes:
        raise Refused(f"There is no recipe:{name}. The recipes are: {', '.join(sorted(recipes))}.")
    files = project_files(recipes[name])
    write_project(arguments.folder, files)
    editable = [str(path) for path in files if path.suffix in (".py", ".yaml") and path.name != "__init__.py"]
    terminal.say(f"Wrote {terminal.name_some(editable)} to {arguments.folder}. To train:")
    terminal.say(f"  cd {shlex.quote(str(arguments.folder))}\n  unpause train {CONFIG}")
    return 0


def project_files(config: Path) -> dict[Path, bytes]:
    """The config and its package, and each module of the recipes that they lead to, at the project's top level."""
    root = config.parents[1]
    files = {Path(CONFIG): as_project_file(config)}
    needed = [config, *files_in(config.parent)]
    for source in needed:  # grows as imports are found
        if source != config:
            files[source.relative_to(root)] = as_project_file(source)
        for name in RECIPE_MODULE.findall(source.read_text("utf-8")) if source.suffix in (".py", ".yaml") else ():
            needed += [path for path in files_of_module(root, name) if path not in needed]
    return files


def files_of_module(root: Path, name: str) -> list[Path]:
    """With its package's data, but without the package's other modules."""
    top, _, inner = name.partition(".")
    if not (root / top).is_dir():
        return [root / f"{top}.py"]
    return [path for path in files_in(root / top) if path.suffix != ".py" or path.stem in (inner, "__init__")]


def files_in(package: Path) -> list[Path]:
    return [path for path in sorted(package.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]


def as_project_file(source: Path) -> bytes:
    if source.suffix not in (".py", ".yaml"):
        return source.read_bytes()
    text = RECIPE_MODULE.sub(r"\1", source.read_text("utf-8"))
    return text.encode()


def write_project(folder: Path, files: dict[Path, bytes]) -> None:
    taken = sorted({path.parts[0] for path in files if os.path.lexists(folder / path.parts[0])})
    if taken:
        raise Refused(f"{folder} already has {terminal.name_some(taken)}. Nothing was written. Choose another folder.")
    try:
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with (folder / path).open("xb") as file:
                file.write(content)
    except OSError as problem:
        raise Refused(f"Cannot write the project to {folder}: {problem.strerror}. Choose another folder.") from None
