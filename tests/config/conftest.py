import pytest


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "UNPAUSE_ROOT", "PROJECT_ROOT", "SLURM_NTASKS_PER_NODE", "SLURM_NNODES":
        monkeypatch.delenv(name, raising=False)
