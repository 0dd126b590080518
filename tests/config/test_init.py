import pytest

from unpause import Refused
from unpause.config.load import check_config


def checked(init):
    return check_config({"model": {"_target_": "my.Model"}, "init": init})


@pytest.mark.parametrize("source", ["a.ckpt", ["a.bin", {"path": "b.safetensors", "copy": {"*a*": "*b*"}}], None])
def test_init_is_stored_as_written_and_reads_back_equal(source):
    config = checked({"from": source, "freeze": "encoder"})
    assert config.plain()["init"]["from"] == source
    assert check_config(config.plain()) == config


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ({"from": None, "copy": {"a": "b"}, "freeze": "a"}, "init.from=FILE_OR_RUN"),
        ({"from": "a", "rename": {"*a": "b"}}, r"same number of \*"),
        ({"from": "a", "mismatch": "padd"}, "pad"),
        ({"from": [{"path": "a", "renam": {}}]}, "Did you mean .*rename"),
    ],
)
def test_senseless_init_is_refused(init, message):
    with pytest.raises(Refused, match=message):
        checked(init)
