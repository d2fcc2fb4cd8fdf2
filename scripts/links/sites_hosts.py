"""Test hosts for the scripts that break sites: namespaces on a switch whose cables can be pulled.

The script moves into a namespace of its own first, so it touches no network of the machine's, and
the kernel removes all of it when the script ends. It needs iproute2.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

PORT, PR_SET_PDEATHSIG = 29400, 1
# Importing PyTorch takes seconds, so it is done once, in the process that sites are forked from.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "gradwire.torch"])


def leave_the_machines_network() -> None:
    if "SITES_UNSHARED" not in os.environ:
        os.environ.update(SITES_UNSHARED="1", GRADWIRE_SECRET=os.urandom(16).hex())
        os.environ.update(OMP_NUM_THREADS="1", TORCH_CPP_LOG_LEVEL="FATAL")
        as_root = ["--map-root-user"] * (os.geteuid() != 0)
        os.execvp("unshare", ["unshare", *as_root, "--net", sys.executable, *sys.argv])


class Host:
    def __init__(self, name: str) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.name, self.holder = name, subprocess.Popen(["unshare", "--net", "cat"], **pipes)
        assert self.holder.stdin and self.holder.stdout
        # The echo shows that the namespace is there.
        os.write(self.holder.stdin.fileno(), b"\n")
        assert self.holder.stdout.readline()
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net"]
        self.run("ip link set lo up")

    def run(self, line: str) -> None:
        subprocess.run([*self.enter, *line.split()], check=True)

    def start(self, function: Callable[..., None], *arguments: Any) -> BaseProcess:
        inside = self.holder.pid, self.name, function, arguments
        (process := FORKS.Process(target=_run_inside, args=inside, daemon=True)).start()
        return process


def _run_inside(holder: int, name: str, function: Callable[..., None], arguments: Any) -> None:
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    with open(f"/proc/{holder}/ns/net") as namespace:
        assert libc.setns(namespace.fileno(), 0) == 0
    os.environ.update(GRADWIRE_HOST=name, GLOO_SOCKET_IFNAME="wire")
    function(*arguments)


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


class Network:
    """The sites' hosts, and one more for the rendezvous."""

    def __init__(self, sites: int, mbit: int | None = None) -> None:
        for switch in "near", "far":
            ip(f"link add name {switch} up type bridge")
        hosts = [Host(f"host{index}") for index in range(sites + 1)]
        for index, host in enumerate(hosts):
            ip(f"link add name port{index} type veth peer name wire netns {host.holder.pid}")
            ip(f"link set dev port{index} master near up")
            host.run(f"ip address add 10.0.0.{index + 1}/24 dev wire")
            host.run("ip link set dev wire up")
            if mbit:
                host.run(
                    f"tc qdisc add dev wire root tbf rate {mbit}mbit burst 72000 latency 400ms"
                )
        *self.sites, self.meeting_point = hosts
        self.address = f"10.0.0.{sites + 1}:{PORT}"

    def start_rendezvous(self) -> BaseProcess:
        return self.meeting_point.start(serve_quietly, self.address)

    def cut_off(self, sites: Iterable[int]) -> None:
        """They still reach each other, and nothing else. Packets vanish without an answer."""
        for index in sites:
            ip(f"link set dev port{index} master far")

    def part(self, sites: Iterable[int]) -> None:
        """They reach everything except each other."""
        for index in sites:
            ip(f"link set dev port{index} type bridge_slave isolated on")

    def heal(self, sites: Iterable[int]) -> None:
        for index in sites:
            ip(f"link set dev port{index} master near")
            ip(f"link set dev port{index} type bridge_slave isolated off")


def serve_quietly(address: str) -> None:
    from gradwire._rendezvous.__main__ import serve

    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    serve(address)


class Log:
    """What all sites note, in one file. Appends of single lines do not mix."""

    def __init__(self, path: Path) -> None:
        self.path, self._read = path, 0
        self.entries: list[dict[str, Any]] = []
        path.write_text("")

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}

    def note(self, **entry: Any) -> None:
        with self.path.open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps({'time': time.monotonic(), **entry})}\n".encode())

    def news(self) -> list[dict[str, Any]]:
        with self.path.open("rb") as file:
            file.seek(self._read)
            *lines, _unfinished = file.read().split(b"\n")
        self._read += sum(len(line) + 1 for line in lines)
        # A kill may cut a line short.
        self.entries += (new := [json.loads(line) for line in lines if line.endswith(b"}")])
        return new
