"""Files and overrides to one checked Config."""

from collections.abc import Sequence
from pathlib import Path

from unpause.config.check import check_config
from unpause.config.interpolation import Interpolator, escaped, first_unresolved, without_unresolved
from unpause.config.request import LoadedConfig
from unpause.config.sources import is_override, read_source, recipe_files, with_file, with_override
from unpause.config.text import Document, read_yaml
from unpause.errors import Refused

__all__ = ["check_config", "load_config", "load_stored", "recipe_files"]


def load_config(arguments: Sequence[str]) -> LoadedConfig:
    """Merge files, recipe:NAME and preset:NAME from left to right, then apply the overrides among them."""
    files = [argument for argument in arguments if not is_override(argument)]
    if not files:
        raise Refused("No config is named. Give a YAML file, or try recipe:geoloc.")
    written = Document({}, {"": ", ".join(files)})
    for file in files:
        written = with_file(written, read_source(file))
    stem = Path(files[0].removeprefix("recipe:")).stem
    return _finish(written, [argument for argument in arguments if is_override(argument)], stem)


def load_stored(resolved_yaml: Path, overrides: Sequence[str] = ()) -> LoadedConfig:
    """A run's own native config, with overrides."""
    stored = read_yaml(resolved_yaml)
    written = Document(escaped(stored.values), {"": str(resolved_yaml)} | stored.origins)
    return _finish(written, overrides, resolved_yaml.parent.name)


def _finish(written: Document, overrides: Sequence[str], stem: str) -> LoadedConfig:
    for override in overrides:
        written = with_override(written, override)
    native = Interpolator(written.values, written.origins).resolve(written.values)
    if "vars" in native:
        native["vars"] = without_unresolved(native["vars"])
    if unresolved := first_unresolved(native):
        raise Refused(unresolved.message)
    return LoadedConfig(check_config(native, written.origins), written.values, stem, written.origins)
