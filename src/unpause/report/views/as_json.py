"""The output of --json."""

import json
import math
from typing import Any

from unpause.config.keys import map_leaves


def print_json(data: Any) -> None:
    """Strict JSON: NaN and the infinities become text, as in metrics.jsonl."""
    finite = map_leaves(data, lambda leaf: str(leaf) if isinstance(leaf, float) and not math.isfinite(leaf) else leaf)
    print(json.dumps(finite, indent=2))
