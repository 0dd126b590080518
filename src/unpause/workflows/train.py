"""One launch of a run, from the request to its outcome."""

import contextlib
import dataclasses
import sys
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unpause import compat, terminal
from unpause.bridge.namespace import silence_needless_warnings
from unpause.bridge.ranks import Ranks
from unpause.bridge.targets import Builder, named_targets
from unpause.config.request import Request
from unpause.engine import building
from unpause.engine.cluster import Cluster
from unpause.engine.header import say_entry
from unpause.engine.job import Job
from unpause.errors import EXIT_REFUSED, Refused
from unpause.loggers import check_config as check_loggers
from unpause.runs.folder import RunFolder
from unpause.runs.locate import is_ours
from unpause.runs.output import kept_in
from unpause.runs.plan import Done, Plan, Resume
from unpause.runs.provenance import SourceHashes
from unpause.runs.signals import Wishes
from unpause.slurm.job import current_job
from unpause.workflows import debugging, summary
from unpause.workflows.launch import Launch, load_finished
from unpause.workflows.opening import Opening

_SHARING_SECONDS = 20.0
"""How long a network file system may take to show another node's new file."""


@dataclass(frozen=True)
class Outcome:
    folder: RunFolder
    model: Any
    """With its trained weights, if the caller handed in live objects."""


def train(request: Request, wishes: Wishes, started: float, live: Mapping[str, Any] | None = None) -> Outcome:
    """Raises Refused, Paused, Failed, or the user's own error.

    `live` holds sections to build from in place of the request's, which then only describe them.
    """
    config = request.loaded.config
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        silence_needless_warnings()
        stack.enter_context(building.importable(config))
        stack.enter_context(compat.prepare(config))
        request = _prepared(request, stack)
        wishes.debug = request.debug
        recipe = config.model_copy(update=live)
        recipe = debugging.with_profiler(recipe) if request.profile else recipe
        builder = building.checked_builder(recipe, Builder(where=request.loaded.where))
        check_loggers(config)
        sources = SourceHashes(named_targets(config.plain()))
        sources.current()

        probe = building.probe_trainer(recipe, builder)
        cluster = Cluster(probe)
        opening, folder, plan, index, ranks = _open_together(request, cluster, is_command=live is None)
        builder = dataclasses.replace(builder, run_dir=str(folder.path))
        on_gpu = probe.strategy.root_device.type != "cpu"
        if isinstance(plan, Done):
            if ranks.is_first:
                summary.say_already_finished(folder, folder.read_record(), plan.edited)
            return Outcome(folder, load_finished(recipe, builder, folder) if live else None)

        log = folder.logs / f"launch-{index + 1:03d}{f'-rank{ranks.rank}' if ranks.rank else ''}.log"
        job = Job(
            config=config,
            folder=folder,
            resume=plan if isinstance(plan, Resume) else None,
            ranks=ranks,
            wishes=wishes,
            output=stack.enter_context(kept_in(log, shown=ranks.is_first)),
            sources=sources,
            journal=opening.journal if opening else None,
            settle=opening.settle if opening else lambda: None,
            started=started,
            allow_change=request.allow_change,
            requeues=current_job() is not None,
            step=plan.step if isinstance(plan, Resume) else 0,
        )
        say_entry("run", str(folder))
        for note in (*request.loaded.notes, *(opening.notes if opening else ())):
            terminal.say(note)
        launch = Launch(request, job, cluster, log, opening.undo if opening else lambda: None)
        return Outcome(folder, launch.run(recipe, builder, on_gpu, wants_model=live is not None))


def _prepared(request: Request, stack: contextlib.ExitStack) -> Request:
    destination = request.destination
    if destination.resume is not None and not is_ours(destination.resume):
        request = compat.continue_foreign(request)
    if request.log_level is not None:
        debugging.set_log_level(request.log_level)
    if request.debug:
        stack.enter_context(debugging.readable_tensors())
        request = dataclasses.replace(request, destination=dataclasses.replace(request.destination, root="debug_runs"))
    return request


def _open_together(
    request: Request, cluster: Cluster, is_command: bool
) -> tuple[Opening | None, RunFolder, Plan, int, Ranks]:
    """The first rank opens the folder and tells the others. Ranks that have nothing to do are never started."""
    opening = None
    news: Refused | tuple[RunFolder, Plan, int] | None = None
    if cluster.is_first:
        try:
            opening = Opening(request)
            news = opening.folder, opening.plan, opening.journal.index if opening.journal else 0
        except Refused as refusal:
            if cluster.is_alone:
                raise
            news = refusal
        if opening is not None and isinstance(opening.plan, Done) and cluster.is_alone and is_command:
            return opening, opening.folder, opening.plan, 0, Ranks()

    try:
        rerun = ["-m", "unpause", *request.command[1:]] if is_command else sys.orig_argv[1:]
        ranks = cluster.join([sys.executable, *rerun])
        news = ranks.from_first(news)
        assert news is not None
        if not isinstance(news, Refused) and not isinstance(news[1], Done):
            news = _check_shared(news[0], ranks) or news
    except BaseException:
        if opening is not None:
            opening.undo()
        raise
    if isinstance(news, Refused):
        if opening is not None:
            opening.undo()
        if ranks.is_first:
            terminal.error(str(news))
        cluster.on_lost_rank = lambda _reason: None
        ranks.wait()  # a launcher kills the first rank as soon as another exits
        raise SystemExit(EXIT_REFUSED)
    return opening, *news, ranks


def _check_shared(folder: RunFolder, ranks: Ranks) -> Refused | None:
    if ranks.size == 1:
        return None
    lease = ranks.from_first(_read(folder.lease))
    deadline = time.monotonic() + _SHARING_SECONDS
    while _read(folder.lease) != lease and time.monotonic() < deadline:
        time.sleep(0.5)
    blind = [str(rank) for rank, sees in enumerate(ranks.from_all(_read(folder.lease) == lease)) if not sees]
    if not blind:
        return None
    return Refused(
        f"Rank {terminal.name_some(blind)} cannot see {folder.path}. Put the run on a file system that all nodes"
        " share, with --run-dir or UNPAUSE_ROOT."
    )


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return None
