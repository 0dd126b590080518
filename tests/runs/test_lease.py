import os
import time

import pytest

from unpause.errors import Refused
from unpause.runs import lease
from unpause.runs.folder import RunFolder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.5)
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    return RunFolder(tmp_path)


def test_holder_that_died_on_another_host_is_waited_out(folder):
    hold = lease.Hold(folder)
    marker = folder.lease.read_text().replace(f"host={lease.holder(folder).host}", "host=elsewhere")
    hold.release()
    folder.lease.write_text(marker)
    assert lease.holder(folder) == ("elsewhere", os.getpid())
    os.utime(folder.lease, (0, time.time() - 60))
    assert lease.holder(folder) is None
    hold = lease.Hold(folder)
    assert hold.is_held()
    hold.release()


def test_live_holder_is_named_and_needs_no_file_locks(folder, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    for name in "flock", "lockf":
        monkeypatch.delattr(fcntl, name)
    hold = lease.Hold(folder)
    with pytest.raises(Refused, match=f"process {os.getpid()}"):
        lease.Hold(folder)
    hold.release()
    assert lease.holder(folder) is None
