from support.models import Data, Model
from support.sweep import assert_exact_from_every_save_point


def test_plain_model(tmp_path):
    assert_exact_from_every_save_point(tmp_path, Model, Data)


def test_cli(lab):
    print(lab.train("a", "stages=[validate,fit,test]", "checkpoint.monitor=val/loss"))
    print(lab.train("b", "stages=[validate,fit,test]", "checkpoint.monitor=val/loss", stop="TERM@5", expect=75))
    print(lab.train("b", "stages=[validate,fit,test]", "checkpoint.monitor=val/loss"))
    print(lab.train("b", "stages=[validate,fit,test]", "checkpoint.monitor=val/loss"))
    lab.assert_same("a", "b")
