import functools

import pytest
from omegaconf import DictConfig

from unpause.bridge.targets import Builder, import_target
from unpause.errors import Refused

FRACTION = {"_target_": "fractions.Fraction", "_args_": [1, 2]}


def test_nodes_build_inside_mappings_and_lists():
    node = {
        "_target_": "builtins.dict",
        "a": [FRACTION],
        "b": {"c": FRACTION | {"_partial_": True}},
        "d": "${run:dir}/x",
    }
    built = Builder(run_dir="/runs/a").build(node, "model")
    assert built["a"] == [0.5] and built["d"] == "/runs/a/x"
    assert isinstance(built["b"]["c"], functools.partial) and built["b"]["c"]() == 0.5


def test_children_can_stay_unbuilt_as_omegaconf():
    node = {"_target_": "builtins.dict", "_recursive_": False, "_convert_": "omegaconf", "a": FRACTION}
    child = Builder().build(node, "model")["a"]
    assert isinstance(child, DictConfig) and child._target_ == "fractions.Fraction"


def test_nested_typo_names_its_whole_key():
    node = {"_target_": "builtins.dict", "layers": [{"_target_": "torch.nn.Dropout", "inplce": True}]}
    with pytest.raises(Refused, match=r"a\.yaml: unknown key model\.layers\.0\.inplce\. Did you mean .*inplace\?"):
        Builder(where=lambda key: "a.yaml").check(node, "model")


def test_package_that_the_users_module_lacks_is_named_with_the_line(tmp_path, monkeypatch):
    (tmp_path / "needs_more.py").write_text("\nimport absent_package\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Refused, match=r"'absent_package' \(.*needs_more\.py, line 2\)"):
        import_target("needs_more.Model")


def test_module_is_found_by_any_file_name_and_behind_a_class_of_its_name(tmp_path, monkeypatch):
    (tmp_path / "hiding").mkdir()
    (tmp_path / "hiding" / "__init__.py").write_text("from .Net import Net")
    for name in "Net", "3d-net":
        (tmp_path / "hiding" / f"{name}.py").write_text("class Net: pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_target("hiding.Net.Net") is import_target("hiding.Net")
    assert import_target("hiding.3d-net.Net").__module__ == "hiding.3d-net"


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"_args_": 5}, "model.optimizer._args_ is 5, and it must be a list"),
        ({"_partial_": "false"}, "must be true or false"),
        ({"_convert_": "omgaconf"}, "must be all or omegaconf"),
        ({}, "set model.optimizer._partial_=true"),
    ],
)
def test_mistake_in_how_to_build_is_refused_with_the_fix(more, expected):
    with pytest.raises(Refused, match=expected):
        Builder().check({"_target_": "torch.optim.SGD", **more}, "model.optimizer")
