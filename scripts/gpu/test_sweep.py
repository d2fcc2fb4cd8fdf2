"""A sweep of PyTorch jobs that allocate late shares one real GPU and never runs out of memory.

Run as a script, this file is one job of that sweep.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

GIB = 1 << 30
AT_ONCE = 6
JOBS = 9
# Left in each share for the job's CUDA context.
CONTEXT_BYTES = 3 * GIB // 2
# Leaves pytest time to report before a limit of 45 seconds.
SWEEP_SECONDS = 38


def job(folder: Path, number: int, size: int) -> None:
    """Allocates once the first jobs have all started, and ends once they have all allocated."""

    def meet(stage: str) -> None:
        (folder / f"{stage}-{number}").touch()
        while len(list(folder.glob(f"{stage}-*"))) < AT_ONCE:
            time.sleep(0.05)

    started = time.monotonic()
    import torch

    meet("started")
    values = torch.ones(size, dtype=torch.uint8, device="cuda")
    assert values[-1].item() == 1
    meet("allocated")
    if number == 0:
        (folder / "full.json").write_text(json.dumps(survey()))
        (folder / "surveyed").touch()
    while not (folder / "surveyed").exists():
        time.sleep(0.05)
    (folder / f"span-{number}").write_text(json.dumps([started, time.monotonic()]))


def survey() -> dict:
    """The first GPU that a job may use, as `gpu-select list` describes it."""
    listed = subprocess.run(["gpu-select", "list", "--json"], check=True, capture_output=True)
    return next(gpu for gpu in json.loads(listed.stdout)["gpus"] if gpu["score"] is not None)


def test_jobs_that_allocate_late_fill_the_card_and_never_run_out_of_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_SELECT_LOCK_DIR", str(tmp_path / "locks"))
    gpu = survey()
    share = int(gpu["free_bytes"] / (AT_ONCE + 0.5))
    size = share - CONTEXT_BYTES
    assert JOBS * size > gpu["total_bytes"], "all jobs at once would fit, which shows nothing"
    script = [sys.executable, os.path.abspath(__file__), str(tmp_path)]
    lines = [shlex.join([*script, str(number), str(size)]) for number in range(JOBS)]
    (tmp_path / "jobs").write_text("\n".join(lines))

    limit = ["timeout", str(SWEEP_SECONDS)]
    each = ["gpu-select", "each", "--only", gpu["uuid"], "--memory", str(share), "jobs"]
    sweep = subprocess.run([*limit, *each], cwd=tmp_path, capture_output=True, text=True)
    logs = {log.name: log.read_text()[-500:] for log in tmp_path.glob("jobs.logs/*.log")}
    assert sweep.returncode == 0, f"{sweep.stderr}\n{logs}"

    spans = [json.loads(path.read_text()) for path in tmp_path.glob("span-*")]
    peak = max(sum(start <= now < end for start, end in spans) for now, _ in spans)
    assert (len(spans), peak) == (JOBS, AT_ONCE)
    full = json.loads((tmp_path / "full.json").read_text())
    used = [entry["used_bytes"] for entry in full["shares"]]
    print(f"{peak} at once; each reserved {share} bytes and allocated {size}; list saw {used}")
    assert len(used) == AT_ONCE and full["free_bytes"] < share
    # Some containers hide the processes from NVML, and the use is then unknown.
    assert all(size <= figure <= share for figure in used if figure is not None)


if __name__ == "__main__":
    job(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
