"""The output of --json."""

import json
from typing import Any

from unpause.runs.metrics import spell_non_finite


def print_json(data: Any) -> None:
    print(json.dumps(spell_non_finite(data), indent=2))
