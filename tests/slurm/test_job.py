from unpause.slurm.job import Job, current_job


def test_job_that_makes_no_progress_three_times_is_not_requeued(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "last 3 launches made no progress" in Job("7", 3).requeue([True, False, False, False])
    assert "scontrol is not on the PATH" in Job("7", 3).requeue([False, True, False, False])


def test_array_task_names_itself_and_not_its_array(monkeypatch):
    for name, value in {"JOB_ID": "7", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "2", "RESTART_COUNT": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert current_job() == Job("7_2", 1)
