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
RECIPE_MODULE = re.compile(r"\bunpause\.recipes\.(\w+)")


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
    """The config, and each module or package of the recipes that it leads to, as top-level ones of the project."""
    root = config.parents[1]
    files = {Path(CONFIG): as_project_file(config)}
    needed = [config.parent.name]
    for name in needed:  # grows as imports are found
        for source in sorted([*root.glob(f"{name}.py"), *root.glob(f"{name}/**/*")]):
            if source.is_dir() or "__pycache__" in source.parts or source == config:
                continue
            files[source.relative_to(root)] = as_project_file(source)
            if source.suffix in (".py", ".yaml"):
                needed += sorted(set(RECIPE_MODULE.findall(source.read_text("utf-8"))) - set(needed))
    return files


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
