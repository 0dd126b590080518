import ast

import pytest

from unpause.cli.main import main
from unpause.config.load import load_config, recipe_files


def test_new_project_trains_as_it_is_and_on_its_own_code(lab):
    assert "cd 'my project'" in lab.run("new", "my project")
    project = lab.folder / "my project"
    model = project / "starter/model.py"
    model.write_text(model.read_text().replace("/accuracy", "/hits"))
    lab.run("train", "train.yaml", "trainer.accelerator=cpu", "--run-dir", "run", cwd=project)
    assert lab.metrics("my project/run")[-1]["test/hits"] > 0.9


@pytest.mark.parametrize("name", recipe_files())
def test_copy_of_a_recipe_holds_all_that_it_imports(tmp_path, name):
    assert main(["new", str(tmp_path), "--from", f"recipe:{name}"]) == 0
    recipes = recipe_files()[name].parents[1]
    modules = {"/".join(path.relative_to(recipes).with_suffix("").parts) for path in recipes.rglob("*.py")}
    target = load_config([str(tmp_path / "train.yaml"), "init=null"]).config.model["_target_"]
    imported = {target.rpartition(".")[0]}
    for path in tmp_path.rglob("*.py"):
        assert "unpause.recipes" not in path.read_text()
        imported |= {node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)}
    needed = {module.replace(".", "/") for module in imported} & modules
    assert needed
    assert [module for module in needed if not (tmp_path / f"{module}.py").exists()] == []


@pytest.mark.parametrize("name", ["worldmodel", "video"])
def test_copy_leaves_out_what_only_stored_runs_need(tmp_path, name):
    main(["new", str(tmp_path), "--from", f"recipe:{name}"])
    assert (tmp_path / "clips/scenes.py").exists() and (tmp_path / "clips/photos/CREDITS.txt").exists()
    assert [path for path in ("clips/data.py", "clips/camera.py", name) if (tmp_path / path).exists()] == []


def test_copy_keeps_the_data_and_its_licence(tmp_path):
    main(["new", str(tmp_path), "--from", "recipe:geoloc"])
    for name in "towns.tsv.xz", "world.png", "LICENSE.md":
        original = recipe_files()["geoloc"].parent / "assets" / name
        assert (tmp_path / "geoloc/assets" / name).read_bytes() == original.read_bytes()


@pytest.mark.parametrize("taken", ["train.yaml", "starter"])
def test_nothing_is_written_if_a_name_is_taken(tmp_path, capsys, taken):
    (tmp_path / taken).write_text("mine")
    assert main(["new", str(tmp_path)]) == 2
    assert taken in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(taken, "mine")]


def test_file_in_place_of_the_folder_is_refused(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert main(["new", str(tmp_path / "notes")]) == 2
    assert "Cannot write the project" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "mine"


def test_unknown_recipe_lists_the_known_ones(tmp_path, capsys):
    assert main(["new", str(tmp_path / "project"), "--from", "recipe:geolok"]) == 2
    message = capsys.readouterr().err
    assert all(name in message for name in recipe_files())
    assert not (tmp_path / "project").exists()
