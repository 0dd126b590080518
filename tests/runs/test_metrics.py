import json
import math

import pytest

from unpause.runs.metrics import RowFile, encode_row


def test_row_is_strict_json_at_any_depth():
    row = json.loads(encode_row({"loss": math.nan, "by_class": [1.0, math.inf]}), parse_constant=pytest.fail)
    assert row == {"loss": "nan", "by_class": [1.0, "inf"]}


@pytest.mark.parametrize(("keep_bytes", "steps"), [(None, [1, 2]), (10**6, [1, 2]), (12, [1]), (15, [1]), (0, [])])
def test_new_rows_never_join_half_an_old_one(tmp_path, keep_bytes, steps):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b'{"step": 1}\n{"step": 2}\n{"step": 3, "' + b"x" * 100_000)
    rows = RowFile(path, keep_bytes)
    rows.append({"step": 9})
    rows.close()
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [*steps, 9]
    assert rows.length == path.stat().st_size
