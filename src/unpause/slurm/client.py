"""Calls to sbatch, squeue and sinfo."""

import os
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from unpause.errors import Refused
from unpause.slurm.limits import parse_limit

_PATIENCE_SECONDS = 120
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class Partition(NamedTuple):
    limit: float | None = None
    """The time that a job gets when it asks for none."""
    has_gpus: bool | None = None


class Queued(NamedTuple):
    state: str
    limit: float | None


def require_sbatch() -> None:
    if shutil.which("sbatch") is None:
        raise Refused("sbatch is not on the PATH. Submit from a node of the cluster; --dry-run prints the script.")


def sbatch(script: Path, options: Sequence[str]) -> str:
    """Returns the job's id. The options are in the script too, where a variable such as SBATCH_ACCOUNT would win."""
    done = _call("sbatch", "--parsable", *options, str(script))
    lines = done.stdout.strip().splitlines()
    if done.returncode or not lines or not lines[-1].partition(";")[0].isdecimal():
        raise Refused(f"sbatch did not take the job:\n{(done.stderr or done.stdout).strip()}")
    return lines[-1].partition(";")[0]


def queued(ids: Collection[str]) -> dict[str, Queued]:
    """Those of the jobs that wait or run. An array's task is named ARRAY_INDEX."""
    if not ids or shutil.which("squeue") is None:
        return {}
    arrays = ",".join(sorted({name.partition("_")[0] for name in ids}))
    states = "--states=pending,configuring,running,suspended,completing"
    done = _call("squeue", "--noheader", "--all", "--array", states, f"--jobs={arrays}", "--format=%i %T %l")
    if done.returncode and "Invalid job id" not in done.stderr:  # SLURM soon forgets a job that has ended
        raise Refused(f"squeue cannot tell whether job {arrays} is still there: {done.stderr.strip()}")
    rows = (line.split() for line in done.stdout.splitlines())
    return {row[0]: Queued(row[1].lower(), parse_limit(row[2])) for row in rows if len(row) == 3 and row[0] in ids}


def describe_partition(names: str | None) -> Partition:
    """As far as sinfo tells. Without a name, the default one."""
    if shutil.which("sinfo") is None:
        return Partition()
    lines = _call("sinfo", "--noheader", "--all", "--format=%P %L %l %G").stdout.splitlines()
    rows = [row for line in lines if len(row := line.split()) >= 4]
    rows = [row for row in rows if (row[0].rstrip("*") in names.split(",") if names else row[0].endswith("*"))]
    if not rows:
        return Partition()
    limits = [limit for row in rows if (limit := parse_limit(row[1]) or parse_limit(row[2]))]
    return Partition(min(limits, default=None), any("gpu" in row[3] for row in rows))


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    # From inside a job, its variables would reach the new one: an array index, a task count, a CPU mask.
    dropped = ("SQUEUE_", "SINFO_", *(["SLURM_"] if "SLURM_JOB_ID" in os.environ else []))
    environment = {k: v for k, v in os.environ.items() if k in _SITE_VARIABLES or not k.startswith(dropped)}
    try:
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        raise Refused(f"{command[0]} did not answer in {_PATIENCE_SECONDS} s. Look at squeue, and try again.") from None
