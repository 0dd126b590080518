"""Stages of known libraries that take their seed from the clock, and so differ in every launch."""

from unpause.state.kinds import package_of
from unpause.state.walk import walk


def seeded_by_the_clock(loader: object) -> list[str]:
    """Each such stage, with the setting that mends it."""
    stages = [one.value for one in walk({"": loader}) if package_of(type(one.value)) == "webdataset"]
    return sorted({reason for stage in stages if (reason := _reason(stage))})


def _reason(stage: object) -> str | None:
    kind, fields = type(stage).__name__, getattr(stage, "__dict__", {})
    if kind == "FilterFunction" and fields["f"].__name__ == "_shuffle":
        is_seeded = any(fields["kw"].get(name) is not None for name in ("seed", "rng"))
        return None if is_seeded else "webdataset's shuffle (pass it rng=random)"
    if kind == "ResampledShards" and not fields.get("deterministic"):
        return "webdataset's ResampledShards (pass it deterministic=True)"
    return None
