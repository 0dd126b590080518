"""One HTML file that holds everything it shows."""

import base64
import colorsys
import hashlib
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import yaml

from unpause import __version__, terminal
from unpause.config.keys import flatten
from unpause.errors import Refused
from unpause.report import wording
from unpause.report.curves import Curve, Point, in_reading_order
from unpause.report.details import Details, read_details
from unpause.report.goodput import KINDS
from unpause.report.listing import find_runs, score_of
from unpause.report.media import Track, collect_media
from unpause.report.settings import differing_keys, spell_in
from unpause.report.summary import Summary, open_run
from unpause.runs.files import write_text
from unpause.runs.folder import RunFolder, folders_named

_ASSETS = files("unpause.report") / "assets"
_COLOURS = (
    "#3b7dd8",
    "#e8772e",
    "#2fa36b",
    "#d6456a",
    "#8a63d2",
    "#17a5b8",
    "#b5920f",
    "#d060b8",
    "#8a6a55",
    "#77808c",
)
_BUCKETS_IN_ALL = 150_000
_BUCKETS_A_CURVE = 100, 1500
_MOST_MARKS = 200


def gather_runs(names: Sequence[str]) -> list[Summary]:
    """Each name is a run, or a folder that holds runs, such as a sweep's."""
    runs: dict[Path, Summary] = {}
    for name in names:
        root = next(iter(folders_named(name)), None)
        inside = [run for run in find_runs(root) if run.folder.path != root.absolute()] if root else []
        for run in inside or [open_run(name)]:
            if run.status == "damaged":
                terminal.warn(f"{run.folder} is left out of the report: {run.reason}.")
            else:
                runs.setdefault(run.folder.path.resolve(), run)
    if not runs:
        raise Refused("None of these runs can be read, so there is nothing to report.")
    return list(runs.values())


def write_report(runs: Sequence[Summary], output: Path, media_bytes: float) -> None:
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise Refused(f"{output} is not the name of a page. Give a file that ends in .html.")
    details = [read_details(run) for run in runs]
    tracks = collect_media([run.folder for run in runs], media_bytes)
    page = _render(details, tracks)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # A folder's name need not be valid Unicode.
        write_text(output, page.encode(errors="replace").decode())
    except OSError as error:
        raise Refused(f"Cannot write {output}: {error.strerror}. Choose another file with -o.") from None


def _render(details: Sequence[Details], tracks: Sequence[Track]) -> str:
    names = _short_names([each.run.folder for each in details])
    runs = [
        {
            "name": name,
            "colour": _colour(index),
            "details": each,
            "score": score_of(each.run),
            "settings": flatten(each.run.record.config),
            "config": yaml.safe_dump(each.run.record.config, sort_keys=False, allow_unicode=True),
        }
        for index, (name, each) in enumerate(zip(names, details, strict=True))
    ]
    monitored = [each.run.best.metric for each in details if each.run.best]
    metrics = in_reading_order(list({name for each in details for name in each.curves}), monitored)
    drawn = [name for name in metrics if any(len(each.curves.get(name, ())) > 1 for each in details)]
    data = {
        "runs": [
            {"name": name, "colour": _colour(index), "restarts": each.restart_steps}
            for index, (name, each) in enumerate(zip(names, details, strict=True))
        ],
        "charts": _charts(details, drawn),
        "media": _galleries(tracks),
    }
    script = "\n".join(_asset(name) for name in ("uplot/uPlot.iife.min.js", "charts.js", "media.js", "page.js"))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        value=wording.format_value,
        share=wording.format_share,
        moment=wording.format_moment,
        counted=wording.counted,
        duration=terminal.format_duration,
        setting=spell_in,
    )
    return environment.from_string(_asset("page.html.jinja")).render(
        runs=runs,
        metrics=metrics,
        differing=differing_keys([flatten(each.run.record.config) for each in details if each.run.record.config]),
        kinds=KINDS,
        data=data,
        media_left_out=sum(len(track.files) - len(track.frames) for track in tracks),
        style=_asset("uplot/uPlot.min.css") + _asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        uplot_licence=_asset("uplot/LICENSE"),
        version=__version__,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _short_names(folders: Sequence[RunFolder]) -> list[str]:
    names = [folder.path.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [str(folder) for folder in folders]


def _colour(index: int) -> str:
    if index < len(_COLOURS):
        return _COLOURS[index]
    golden_turn = index * 0.381966 % 1  # Neighbours stay far apart in hue.
    return "#" + bytes(round(part * 255) for part in colorsys.hls_to_rgb(golden_turn, 0.48, 0.6)).hex()


def _charts(details: Sequence[Details], names: Sequence[str]) -> list[dict[str, Any]]:
    """The more curves there are, the fewer points each gets, so that the page stays quick."""
    count = sum(name in each.curves for name in names for each in details)
    fewest, most = _BUCKETS_A_CURVE
    buckets = max(fewest, min(most, _BUCKETS_IN_ALL // max(count, 1)))
    return [
        {
            "name": name,
            "curves": [
                {"run": run, **_thin(each.curves[name], buckets)}
                for run, each in enumerate(details)
                if name in each.curves
            ],
        }
        for name in names
    ]


def _thin(curve: Curve, buckets: int) -> dict[str, Any]:
    finite = curve.finite().by_step()
    bad = sorted(curve.non_finite_steps()) if len(finite) < len(curve) else []
    is_long = len(finite) > 2 * buckets
    return {
        "points": _columns(finite.outline(buckets if is_long else len(finite))),
        "means": _columns(finite.means(buckets)) if is_long else None,
        "nonFinite": bad[:: len(bad) // _MOST_MARKS + 1],
    }


def _columns(points: Sequence[Point]) -> list[list[float]]:
    return [[step for step, _ in points], [float(f"{value:.7g}") for _, value in points]]


def _galleries(tracks: Sequence[Track]) -> list[dict[str, Any]]:
    filled = [track for track in tracks if track.frames]
    return [
        {"name": key, "tracks": [{"run": track.run, "frames": track.frames} for track in filled if track.key == key]}
        for key in sorted({track.key for track in filled})
    ]
