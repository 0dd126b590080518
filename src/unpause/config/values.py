"""Kinds of value that several sections share. Loads without pydantic."""

import re

import durationpy


def parse_seconds(text: str | float) -> float:
    """A number of seconds, or a time such as 30s, 10m or 1h30m."""
    problem = ValueError(f"{text!r} is not a time. Write it as 30s, 10m or 2h")
    if isinstance(text, str) and not re.fullmatch(r"\d+(\.\d+)?", text):
        compact = text.replace(" ", "")
        # durationpy skips over characters that it does not know.
        if not re.fullmatch(r"(\d+(\.\d+)?(ms|s|m|h|d|w))+", compact):
            raise problem
        text = durationpy.from_str(compact).total_seconds()
    if not 0 < float(text) < float("inf"):
        raise problem
    return float(text)
