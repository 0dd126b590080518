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
