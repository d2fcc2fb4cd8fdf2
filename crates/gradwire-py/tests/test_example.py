"""The example, started as its first lines say."""

import os
import re
import subprocess
import sys
from pathlib import Path

from ranks import DEVICE


def test_the_example_learns_and_saves_traffic_under_torchrun():
    example = Path(__file__).parents[1] / "examples/train.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if DEVICE == "cpu" else {}
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **hidden}
    output = subprocess.check_output([*torchrun, *local, example], text=True, env=env, timeout=600)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 3, output
    assert float(re.search(r"([\d.]+) times", output)[1]) > 7, output
    assert f"on {DEVICE}" in output
