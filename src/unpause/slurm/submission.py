"""What a run folder keeps of its newest submission."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Submission:
    job: str
    """As scontrol takes it."""
    options: list[str]
    """Those for sbatch that a later job of the run should have too."""
    grace: float | None
    """None unless the user chose it."""

    @classmethod
    def read(cls, path: Path) -> "Submission | None":
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(path.read_bytes())
            return cls(str(stored["job"]), list(stored["options"]), stored["grace"])
        return None

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2) + "\n"
