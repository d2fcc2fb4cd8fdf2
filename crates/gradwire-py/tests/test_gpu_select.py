"""`gradwire.gpu_select`, in processes of a made-up machine with gpu-select's doubles of NVML."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

DOUBLE = Path(__file__).resolve().parent / "../../gpu-select/tests/support/double.c"
UUIDS = [f"GPU-{n:02x}c0ffee-1234-5678-9abc-def012345678" for n in range(2)]
PRELUDE = f"""
import ctypes, gc, os, sys, threading, time
import gradwire
from gradwire.gpu_select import *
from pytest import raises
UUIDS = {UUIDS}
def start_cuda(): ctypes.CDLL("libcuda.so.1").cuInit(0)
def holders(): return [gpu["holder"] and gpu["holder"]["pid"] for gpu in survey()["gpus"]]
"""

pytestmark = pytest.mark.skipif(
    not (DOUBLE.exists() and shutil.which("cc")), reason="needs the repository and a C compiler"
)


class Machine:
    """Two cards of 80 GiB, of which the first has 10 GiB free and the second 80."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        nvml = ["-DNVML", "-DPROCESS_API=3"]
        for name, flags in [("libcuda.so.1", []), ("libnvidia-ml.so.1", nvml)]:
            build = ["cc", "-shared", "-fPIC", "-o", folder / name, DOUBLE, *flags]
            subprocess.run(build, check=True)
        cards = [
            f"{UUIDS[n]}|H100|81920 {free << 10} {n} 0 16896 9 0 0 0 0 -1 0 0 0 0 0\n"
            for n, free in enumerate([10, 80])
        ]
        (folder / "cards").write_text("0 2\n" + "".join(cards))

    def start(self, code):
        kept = {name: os.environ[name] for name in ["PATH", "PYTHONPATH"] if name in os.environ}
        places = dict.fromkeys(["FAKE_MACHINE", "LD_LIBRARY_PATH"], str(self.folder))
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code)],
            env={**kept, **places, "GPU_SELECT_LOCK_DIR": str(self.folder / "locks")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.processes.append(process)
        return process

    def run(self, code):
        process = self.start(code)
        output = process.communicate(timeout=120)[0]
        assert process.returncode == 0, output

    def hold(self, arguments):
        process = self.start(f"print(*select({arguments}).uuids); sys.stdin.read()")
        assert process.stdout.readline().startswith("GPU-")
        return process


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    for process in machine.processes:
        with process:
            process.kill()


def test_a_block_locks_and_confines_and_then_restores(machine):
    machine.run("""
        with gradwire.gpu_select.select(gpus=1, min_free="20GiB", wait=True) as selection:
            assert selection.uuids == [UUIDS[1]] == [os.environ["CUDA_VISIBLE_DEVICES"]]
            assert holders() == [None, os.getpid()] and "GPU 1" in selection.reason
        assert holders() == [None, None] and "CUDA_VISIBLE_DEVICES" not in os.environ
        os.environ.update(CUDA_VISIBLE_DEVICES="0,1", GPU_SELECT_EXPORT="index")
        with select("all", exclude=0):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "1"
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1" and "CUDA_DEVICE_ORDER" not in os.environ
    """)


def test_a_plain_call_holds_without_being_kept_and_may_be_repeated(machine):
    machine.run("""
        select(wait=True)
        gc.collect()
        assert holders() == [None, os.getpid()]
        with raises(RuntimeError, match="already has a selection"):
            select(2)
        select(wait=True).release()
        assert holders() == [None, None]
    """)


def test_shares_fill_a_card_and_show_in_the_survey(machine):
    machine.hold('memory="50GiB", label="first"')
    machine.run("""
        with raises(Busy, match="its sharers leave 30.0 GiB"):
            select(memory="31GiB")
        select(memory=30 << 30)
        shares = survey()["gpus"][1]["shares"]
        assert [(share["label"], share["reserved_bytes"] >> 30) for share in shares] == [
            ("first", 50), ("python", 30)
        ]
    """)


def test_a_wait_lets_threads_run_and_ends_on_ctrl_c_or_with_the_holder(machine):
    holder = machine.hold("2")
    waiter = machine.start("""
        def watch():
            while not survey()["queue"]:
                time.sleep(0.01)
            time.sleep(0.2)
            print("queued")
        threading.Thread(target=watch).start()
        with raises(KeyboardInterrupt):
            select(wait=True)
        assert survey()["queue"] == []
        print(*select(wait=True).uuids)
    """)
    lines = sorted(waiter.stdout.readline() for _ in range(2))
    assert lines[0] == "queued\n" and lines[1].startswith("waiting: 1 GPU wanted")
    waiter.send_signal(signal.SIGINT)
    assert waiter.stdout.readline().startswith("waiting")
    holder.kill()
    assert waiter.communicate(timeout=120)[0].splitlines()[-1] in UUIDS


def test_cancel_ends_a_waiter_and_no_holder(machine):
    holder = machine.hold("2")
    waiter = machine.start("select(wait=True)")
    waiter.stdout.readline()
    machine.run(f"""
        with raises(ValueError, match="not in the queue"):
            cancel({holder.pid})
        cancel({waiter.pid})
    """)
    assert (waiter.wait(), holder.poll()) == (-signal.SIGTERM, None)


def test_a_choice_after_cuda_has_started_is_refused_unless_it_changes_nothing(machine):
    machine.run("""
        start_cuda()
        with raises(RuntimeError, match="CUDA has already started"):
            select(wait=True)
        assert holders() == [None, None]
        assert sorted(select(2).uuids) == UUIDS
    """)
    machine.run("""
        with select(only=0):
            start_cuda()
        assert select().uuids == [UUIDS[0]]
    """)


def test_a_selection_that_must_start_cuda_itself_says_so(machine):
    (machine.folder / "libnvidia-ml.so.1").write_text("")
    machine.run("""
        with raises(RuntimeError, match="CUDA started during the selection"):
            select()
        assert holders() == [None, None]
    """)


def test_errors_tell_busy_from_impossible_from_mistaken(machine):
    machine.run("""
        for error, words, arguments in [
            (Busy, "gave up", dict(only=0, min_free="20GiB", timeout=0.05)),
            (Unavailable, "3 GPUs wanted", dict(gpus=3, wait=True)),
            (ValueError, "min_free is", dict(min_free=20)),
            (ValueError, "memory is", dict(memory="-6GiB")),
            (ValueError, "gpus is", dict(gpus=0)),
            (ValueError, "timeout is", dict(timeout=float("nan"))),
            (ValueError, "names no single GPU", dict(only=[7])),
            (ValueError, "export is", dict(export="name")),
        ]:
            with raises(error, match=words):
                select(**arguments)
        assert holders() == [None, None]
    """)


def test_the_sample_in_the_manual_runs(machine):
    manual = (DOUBLE.resolve().parents[4] / "docs/gpu-select.md").read_text()
    sample = manual.split("```py\n")[1].split("```")[0]
    train = "def train(device): trained.append(survey()['gpus'][1]['shares'])\n"
    machine.run(f"trained = []\n{train}{sample}assert len(trained[0]) == 1")
