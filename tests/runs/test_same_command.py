"""The same command goes on with its run, whatever has happened around it."""

import pytest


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


@pytest.mark.parametrize(("ended_by", "other"), [("max_steps", "max_epochs"), ("max_epochs", "max_steps")])
def test_higher_limit_is_refused_while_the_other_one_ends_the_run(lab, ended_by, other):
    lab.train("run", f"trainer.{ended_by}=1", f"trainer.{other}=6")
    before = lab.record("run"), lab.checkpoints("run")
    assert f"trainer.{ended_by}=-1" in lab.run("train", "-r", "run", f"trainer.{other}=7", expect=2)
    assert (lab.record("run"), lab.checkpoints("run")) == before


def test_step_limit_can_rise_within_the_last_epoch(lab):
    lab.train("run", "trainer.max_epochs=1", "trainer.max_steps=3")
    assert "Finished at step 4" in lab.run("train", "-r", "run", "trainer.max_steps=9")
