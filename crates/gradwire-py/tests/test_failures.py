"""Jobs that go wrong."""

import os
import subprocess
import sys

import pytest
import torch
from gradwire.torch import State, hook

FAILS_IN_MID_STEP = """
import sys, torch, torch.distributed as dist, gradwire.torch
rank = int(sys.argv[1])
dist.init_process_group("gloo", sys.argv[2], rank=rank, world_size=2)
state, values = gradwire.torch.State(), torch.ones(9000)
gradwire.torch.all_reduce(values, state)
if rank == 0:
    gradwire.torch.all_reduce(values, state, async_op=True)
    raise KeyError("the user's own fault")
sys.stdin.read()
"""


def test_a_rank_that_raises_with_a_job_in_flight_exits_while_the_others_live(tmp_path):
    command = [sys.executable, "-c", FAILS_IN_MID_STEP]
    options = {"env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, "stderr": subprocess.PIPE}
    store = f"file://{tmp_path}/store"
    with subprocess.Popen([*command, "1", store], stdin=subprocess.PIPE, **options) as other:
        failed = subprocess.run([*command, "0", store], timeout=150, **options)
        assert other.poll() is None
        other.communicate()
    assert (failed.returncode, other.returncode) == (1, 0), failed.stderr
    assert b"the user's own fault" in failed.stderr


def test_the_python_reducer_of_ddp_is_named_as_the_cause():
    weight = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(TypeError, match="python_reducer"):
        hook(State(), (torch.ones(3), weight))
