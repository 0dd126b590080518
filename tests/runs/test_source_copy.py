from pathlib import Path

import pytest

from unpause.errors import Refused
from unpause.runs import source_copy


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def copy_of(project, monkeypatch, folders=(), modules=None):
    copy = project / "runs/a/job/source"
    source_copy.find_source([*folders, project], modules or {}).write(copy)
    monkeypatch.setenv(source_copy.VARIABLE, str(copy))
    return copy, [Path(entry) for entry in source_copy.copied_import_path()]


def test_code_is_copied_and_data_environments_and_runs_are_not(tmp_path, monkeypatch):
    kept = ["model.py", "net/deep/layers.py", "net/sizes.yaml"]
    others = ["data/a.jpg", "data/labels.json", "weights.pt", ".env", "env/pyvenv.cfg", "env/lib/x.py"]
    make(tmp_path, dict.fromkeys([*kept, *others, "runs/b/run.json", "runs/b/job/source/old.py"], ""))
    make(tmp_path, {"big.json": "0" * 2_000_000})
    (tmp_path / "net/loop").symlink_to(tmp_path)
    _, [here] = copy_of(tmp_path, monkeypatch)
    assert sorted(str(path.relative_to(here)) for path in here.rglob("*") if path.suffix or path.is_symlink()) == kept


def test_code_that_looks_beside_itself_finds_links_to_what_was_not_copied(tmp_path, monkeypatch):
    make(tmp_path, {"model.py": "HERE = __file__", "data/a.bin": "a", "vocabulary.gz": "v", "runs/notes": ""})
    _, [here] = copy_of(tmp_path, monkeypatch)
    assert sorted(path.name for path in here.iterdir() if path.is_symlink()) == ["data", "vocabulary.gz"]
    assert (here / "data/a.bin").read_text() == "a"


def test_import_path_keeps_its_order_and_an_editable_package_comes_alone(tmp_path, monkeypatch):
    project, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    make(project, {"a.py": "", "lib/b.py": "", "src/c/__init__.py": ""})
    make(elsewhere, {"d/__init__.py": "", "unrelated.py": ""})
    modules = {project / "src/c": project / "src", elsewhere / "d": elsewhere}
    copy, path = copy_of(project, monkeypatch, [project / "lib"], modules)
    held = [sorted(child.name for child in entry.iterdir()) for entry in path]
    assert held == [["b.py"], ["a.py", "lib", "src"], ["c"], ["d"]]

    make(project, {"lib/b.py": "edited = True"})
    monkeypatch.chdir(project)
    assert source_copy.edited_since(copy) == ["lib/b.py"]


def test_data_set_inside_a_package_is_left_behind(tmp_path):
    make(tmp_path, {"data/__init__.py": "", **{f"data/{index}.txt": "" for index in range(2001)}})
    source = source_copy.find_source([tmp_path], {})
    assert [name.name for name in (*source.files, *source.others)] == ["__init__.py"]


def test_too_much_source_is_refused(tmp_path, monkeypatch):
    make(tmp_path, {"a.py": "", "b.py": ""})
    monkeypatch.setattr(source_copy, "MOST_FILES", 1)
    with pytest.raises(Refused, match="--live-code"):
        source_copy.find_source([tmp_path], {})
