"""Real launches against an S3 server."""

import json
import shutil
import threading

import pytest
from support.lab import wait_until

GATED = "model._target_=support.unattended.Gated"


def start(lab, s3, *settings, **variables):
    return lab.start("train", "train.yaml", GATED, f"mirror={s3.url}", *settings, "--run-dir", "run", **variables)


def has_committed(s3, step):
    """The manifest follows the pieces, and the deletion of the one before follows it."""
    names = s3.objects("run/")
    return any(name.endswith(f"{step:08d}.ckpt") for name in names) and any("manifests/" in name for name in names)


@pytest.mark.slow
def test_kill_in_the_middle_of_an_upload_leaves_the_commit_before(lab, s3):
    lab.train("straight", GATED)
    in_flight, killed = threading.Event(), threading.Event()

    def hold_up(request):
        if request.method == "PUT" and request.path.endswith("step-00000004.ckpt"):
            in_flight.set()
            killed.wait(120)

    s3.before = hold_up
    launch = start(lab, s3, GATES="3,5,11")
    wait_until(lambda: has_committed(s3, 2))
    (lab.folder / "gate-3").touch()
    wait_until(in_flight.is_set)
    (lab.folder / "gate-5").touch()
    wait_until(lambda: "at gate 11" in launch.output)  # training does not wait for the upload
    launch.kill()
    launch.finish(-9)
    killed.set()

    shutil.rmtree(lab.folder / "run")
    s3.before = lambda request: None
    assert "Resuming at step 2: exact" in start(lab, s3).finish()
    lab.assert_same("straight", "run")
    (listed,) = json.loads(lab.run("ls", s3.url, "--json"))
    assert (listed["status"], listed["restarts"]) == ("finished", 1)
    assert not [name for name in s3.objects("run/objects/000001-") if name.endswith(".ckpt")]
    assert not any(b"dummy-" in path.read_bytes() for path in lab.folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_outage_is_a_warning_and_changes_neither_the_mirror_nor_the_result(lab, s3):
    """The client draws random numbers as it retries, and so does the model."""
    lab.train("straight", GATED)
    launch = start(lab, s3, GATES="3,9")
    wait_until(lambda: has_committed(s3, 2))
    s3.stop()
    before = s3.objects("run/objects/")
    (lab.folder / "gate-3").touch()
    wait_until(lambda: "at gate 9" in launch.output and "will be tried again" in launch.output)
    assert s3.objects("run/objects/").keys() >= {name for name in before if name.endswith(".ckpt")}
    s3.start()
    wait_until(lambda: "works again" in launch.output)
    assert has_committed(s3, 8) and not has_committed(s3, 4)
    (lab.folder / "gate-9").touch()
    assert launch.finish().count("will be tried again") == 1
    lab.assert_same("straight", "run")


@pytest.mark.slow
def test_launch_gives_up_on_its_upload_and_a_later_one_catches_up(lab, s3):
    start(lab, s3, STOP="TERM@3").finish(75)
    s3.before = lambda request: ("ServiceUnavailable", 503)
    output = start(lab, s3, "checkpoint.upload_timeout=1s").finish()
    assert "will be tried again" in output and "Gave up on the upload" in output and "Finished" in output
    s3.before = lambda request: None
    start(lab, s3).finish()
    assert json.loads(lab.run("show", f"{s3.url}/run", "--json"))["status"] == "finished"


@pytest.mark.slow
def test_empty_machine_waits_for_its_mirror_and_never_starts_over(lab, s3):
    start(lab, s3, STOP="TERM@3").finish(75)
    shutil.rmtree(lab.folder / "run")
    s3.stop()
    launch = start(lab, s3)
    wait_until(lambda: "will be tried again" in launch.output)
    s3.start()
    assert "Resuming at step 3: exact" in launch.finish()


@pytest.mark.slow
@pytest.mark.parametrize("denied", ["GET", "PUT", "DELETE", "the bucket"])
def test_missing_permission_or_bucket_is_refused_before_training(lab, s3, denied):
    s3.before = lambda request: ("AccessDenied", 403) if request.method == denied else None
    url = "s3://no-such-bucket/runs" if denied == "the bucket" else s3.url
    output = lab.train("run", f"mirror={url}", expect=2)
    assert "cannot be used" in output and "Traceback" not in output and not (lab.folder / "run").exists()
