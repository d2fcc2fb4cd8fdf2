"""The study must compare like with like."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


def test_schemes_that_lose_nothing_end_with_exacts_loss_and_the_others_do_not(tmp_path):
    corpus, tokens = tmp_path / "corpus.npz", np.random.default_rng(0).integers(512, size=5000)
    np.savez(corpus, training_tokens=tokens, validation_tokens=tokens[:200])
    lossy = ["auto", "rot2,error_feedback=True", "diloco,every=2", "bf16", "powersgd"]
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += [Path(__file__).with_name("study.py"), corpus, "--model=micro", "--device=cpu"]
    command += ["--float32", "--optimizers=muon", "--steps=4", "--batch=2"]
    command += ["--schemes", "exact", "rot2,warmup_steps=4", *lossy]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output(command, env=environment, text=True)
    exact, warm, *others = (json.loads(line) for line in printed.splitlines() if line[0] == "{")
    assert warm["loss"] == exact["loss"] and warm["bits"] == pytest.approx(32, rel=0.01)
    assert [each["scheme"] for each in others] == lossy
    for each in others:
        assert 0 < abs(each["loss"] / exact["loss"] - 1) < 0.02 and each["bits"] < 30
