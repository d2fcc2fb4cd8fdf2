"""The guide's commands print what it shows. `cargo xtask installs` tests its first step."""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TRANSCRIPTS = re.findall(r"```console\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.S)
COMMAND = re.compile(r'^\$ ((?:[^"\n]|"[^"]*")*)\n', re.M)
NUMBER = re.compile(r"(?<!\w)\d[\d,]*(?:\.\d+)?")


def is_like(printed, shown):
    """The words are the same, and the numbers are close unless they are times."""
    if NUMBER.sub("0", printed) != NUMBER.sub("0", shown):
        return False
    actual, expected = (
        [float(number.replace(",", "")) for number in NUMBER.findall(line)]
        for line in (printed, shown)
    )
    return " ms " in shown or actual == pytest.approx(expected, rel=0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.parametrize("step", [0, 1])
def test_a_step_prints_what_the_guide_shows(step):
    assert len(TRANSCRIPTS) == 2
    script = "\n".join(COMMAND.findall(TRANSCRIPTS[step]))
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PET_MASTER_PORT": free_port()}
    env["PET_LOCAL_ADDR"] = "127.0.0.1"
    output = subprocess.check_output(
        ["bash", "-ec", script], cwd=ROOT, env=env, text=True, timeout=600
    )
    printed = iter(output.splitlines())
    for shown in COMMAND.sub("", TRANSCRIPTS[step]).splitlines():
        assert shown == "..." or any(is_like(line, shown) for line in printed), (shown, output)
