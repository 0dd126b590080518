"""The code, the libraries and the commit that a launch runs with."""

import contextlib
import functools
import importlib.metadata
import platform
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from unpause import __version__
from unpause.ownership import is_in_unpause, is_installed, is_library, is_recipe
from unpause.runs.code_hash import code_hash, has_hash

_LIBRARIES = ("torch", "pytorch-lightning", "lightning", "torchmetrics", "numpy")
_OWN_PACKAGES = {"torch", "pytorch_lightning", "lightning", "torchmetrics", "numpy", "unpause"}


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "unpause": __version__}
    for name in _LIBRARIES:
        if module := sys.modules.get(name.replace("-", "_")):
            versions[name] = str(module.__version__)
    return versions


def imported_distributions() -> dict[str, str]:
    """The version of each installed distribution that has been imported, apart from those in `library_versions`."""
    providers = _providers()
    packages = [name for name in providers.keys() & sys.modules.keys() if name not in _OWN_PACKAGES]
    names = {distribution for name in packages if is_library(name) for distribution in providers[name] if distribution}
    return {name: installed_version(name) for name in sorted(names - {*_LIBRARIES})}


@functools.cache
def installed_version(distribution: str) -> str:
    """As it was when first asked for: an upgrade in mid-run does not change what is imported."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


@functools.cache
def _providers() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def git_state() -> dict[str, Any] | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    commit = next(line.split()[2].decode() for line in lines if line.startswith(b"# branch.oid"))
    return {"commit": commit, "dirty": any(not line.startswith(b"#") for line in lines)}


class SourceHashes:
    """A hash of each imported file of the user's, taken when it is first seen, so that later edits do not count."""

    def __init__(self, targets: Iterable[str]) -> None:
        """The packages of the targets count as the user's even where they are installed."""
        self._packages = {target.partition(".")[0] for target in targets} - _OWN_PACKAGES
        self._seen: set[str] = set()
        self._imported: list[str] = []
        self._import_path = _ImportPath()
        self.without_file: list[str] = []
        """The user's classes whose code cannot be hashed, such as those of a notebook's cell."""
        self._hashes: dict[str, str] = {}

    def note_classes(self, *objects: object) -> None:
        for kind in map(type, objects):
            file = getattr(sys.modules.get(kind.__module__), "__file__", None)
            if kind.__module__ != "builtins" and not (file and Path(file).is_file()):
                self.without_file.append(kind.__name__)

    def current(self) -> dict[str, str]:
        """By file name as seen from the import path, so that a moved checkout is no change."""
        before, self._imported = self._imported, list(sys.modules)
        for name in () if before == self._imported else set(self._imported) - self._seen:
            self._seen.add(name)
            module = sys.modules.get(name)
            # Through vars: lazy modules answer every getattr by importing something.
            file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if isinstance(file, str) and file.endswith(".py") and self._is_users(name, file):
                path = Path(file).absolute()
                with contextlib.suppress(OSError):
                    self._hashes.setdefault(self._import_path.name_of(path, name), code_hash(path))
        return dict(sorted(self._hashes.items()))

    def _is_users(self, name: str, file: str) -> bool:
        package = name.partition(".")[0]
        if package in self._packages or is_recipe(name):
            return True
        return not (package in _OWN_PACKAGES or is_installed(file) or is_in_unpause(file))


def edited_files(hashes: Mapping[str, str]) -> list[str]:
    """The files that no longer have their hash. Imports none of them."""
    find = _ImportPath().find
    return [name for name, digest in hashes.items() if (path := find(name)) is None or not has_hash(path, digest)]


class _ImportPath:
    """As it is before the user's objects are built. They may add to it, but a resume checks the files before that."""

    def __init__(self) -> None:
        self._roots = [*(Path(root).absolute() for root in sys.path), Path(__file__).parents[2]]
        self._imported = set(sys.modules)

    def find(self, name: str) -> Path | None:
        package, _, rest = name.partition("/")
        # An editable install may serve a package from outside the import path.
        served = getattr(sys.modules.get(package), "__path__", ()) if rest and package in self._imported else ()
        candidates = [*(Path(path, rest) for path in served), *(root / name for root in self._roots)]
        return next((path for path in candidates if path.is_file()), None)

    def name_of(self, path: Path, module: str) -> str:
        """A name by which `find` comes to this very file."""
        depth = module.count(".") + 1 + (path.name == "__init__.py")
        within = (path.relative_to(root).as_posix() for root in self._roots if path.is_relative_to(root))
        names = "/".join(path.parts[-depth:]), *within
        return next((name for name in names if (found := self.find(name)) and found.samefile(path)), str(path))
