from support.configs import native, request


def test_shineon_options_drive_the_trainer():
    config = native("preset:shineon model.hparams.keep_epochs=1 model.hparams.accumulated_batches=4")
    assert (config["trainer"]["max_epochs"], config["trainer"]["accumulate_grad_batches"]) == (6, 4)
    assert request("preset:shineon -n a").destination.root == "experiments"


def test_shineon_options_follow_the_stage():
    training = native("preset:shineon")["model"]["hparams"]
    testing = native("preset:shineon stages=test init.from=a.ckpt")["model"]["hparams"]
    assert (training["is_train"], training["datamode"], training["checkpoint"]) == (True, "train", "")
    assert (testing["is_train"], testing["datamode"], testing["checkpoint"]) == (False, "test", "a.ckpt")
