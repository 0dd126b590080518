"""The same command goes on with its run, whatever has happened around it."""


def test_named_checkpoint_keeps_meaning_its_run_after_it_is_deleted(lab):
    lab.train("run", stop="TERM@1", expect=75)
    command = "train", "--resume=run/checkpoints/step-00000001.ckpt"
    lab.run(*command, STOP="TERM@6", expect=75)
    assert "step-00000001.ckpt" not in lab.checkpoints("run")
    assert "Resuming at step 7: exact" in lab.run(*command)


def test_moved_project_continues_although_its_config_held_an_absolute_path(lab):
    def train(project, **options):
        words = "model._target_=rooted.Model", f"model.root={project}/data"
        return lab.run("train", lab.folder / "train.yaml", *words, cwd=project, **options)

    before = lab.folder / "before"
    before.mkdir()
    (before / "rooted.py").write_text(
        "from support import models\nclass Model(models.Ramp):\n    def __init__(self, root): super().__init__()\n"
    )
    train(before, STOP="TERM@3", expect=75)
    assert "Resuming at step 3: exact" in train(before.rename(lab.folder / "after"))
