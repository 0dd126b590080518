import os
import subprocess
import sys

import pytest

# Each pair of ranks is forked, and exits through the interpreter's own shutdown, with gloo's threads made slow.
PROGRAM = """
import gc, os, sys
import torch.distributed as dist
from unpause.bridge.ranks import current_ranks

def take_part(meeting, rank):
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    ranks, core = current_ranks(), min(os.sched_getaffinity(0))
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, {core})
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    ranks.barrier()
    sys.exit()

gc.freeze()
for launch in range(8):
    children = [os.fork() or take_part(f"file://{sys.argv[1]}/{launch}", rank) for rank in range(2)]
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the priority of threads")
@pytest.mark.slow
def test_rank_that_exits_just_after_a_collective_does_not_abort(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["0"] * 16, done.stderr
