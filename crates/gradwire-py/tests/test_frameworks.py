"""Each framework's example, run unbroken and then resumed in new processes."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import DEVICE

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_on_two_hosts(*command):
    """What the first rank reports: the digest of its weights, and its state's step and counts."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    shared = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "OMP_NUM_THREADS": 1}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "HF_HUB_OFFLINE": 1}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if DEVICE == "cpu":
        shared["CUDA_VISIBLE_DEVICES"] = ""
    ranks = []
    for rank in range(2):
        own = dict.fromkeys(["RANK", "NODE_RANK", "NCCL_HOSTID", "GRADWIRE_HOST"], rank)
        environment = os.environ | {name: str(value) for name, value in (shared | own).items()}
        output = subprocess.PIPE if rank == 0 else subprocess.DEVNULL
        ranks.append(
            subprocess.Popen([sys.executable, *command], env=environment, stdout=output, text=True)
        )
    try:
        printed = ranks[0].communicate(timeout=300)[0]
        assert ranks[0].returncode == 0 and ranks[1].wait(timeout=60) == 0, printed
    finally:
        for rank in ranks:
            rank.kill()
    digest, *numbers = re.search(
        r"weights (\w+), .*step=(\d+).*sent=(\d+).*saved=(\d+)", printed
    ).groups()
    return digest, *map(int, numbers)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("framework", ["transformers", "accelerate", "lightning"])
def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one(framework, layout, tmp_path):
    if layout == "fsdp" and DEVICE == "cpu" and framework != "lightning":
        pytest.skip("Accelerate shards models only on GPUs")
    command = [EXAMPLES / f"with_{framework}.py", tmp_path, *["--fsdp"] * (layout == "fsdp")]
    digest, step, sent, saved = run_on_two_hosts(*command)
    assert step == 8 and saved > 2 * sent
    assert run_on_two_hosts(*command, "--resume")[:2] == (digest, step)
