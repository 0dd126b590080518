"""The SLURM job that this process runs in."""

import itertools
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

MOST_IDLE_REQUEUES = 3


@dataclass(frozen=True)
class Job:
    id: str
    """As scontrol takes it. An array's bare id would mean all of its tasks."""
    restarts: int

    def requeue(self, progress: Sequence[bool]) -> str:
        """Returns a line on what happened. `progress` tells, for each launch of this job, whether it made any."""
        idle = len(list(itertools.takewhile(lambda made: not made, reversed(progress))))
        if idle >= MOST_IDLE_REQUEUES:
            return f"Job {self.id} is not requeued: its last {idle} launches made no progress. Give it more time."
        try:
            done = subprocess.run(["scontrol", "requeue", self.id], capture_output=True, text=True, timeout=120)
        except FileNotFoundError:
            return f"Job {self.id} is not requeued: scontrol is not on the PATH. Submit it again to continue."
        except subprocess.TimeoutExpired:
            return f"Job {self.id} may not be requeued: scontrol did not answer. Look at squeue."
        if done.returncode:
            return f"Job {self.id} is not requeued: {done.stderr.strip()}. Submit it again to continue."
        return f"Job {self.id} is requeued."


def current_job() -> Job | None:
    environment = os.environ
    if "SLURM_JOB_ID" not in environment:
        return None
    name = environment["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in environment:
        name = f"{environment['SLURM_ARRAY_JOB_ID']}_{environment['SLURM_ARRAY_TASK_ID']}"
    return Job(name, int(environment.get("SLURM_RESTART_COUNT") or 0))
