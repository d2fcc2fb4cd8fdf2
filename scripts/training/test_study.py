"""The study's simulated ranks must train exactly as real ones do."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np


def test_simulated_ranks_end_with_the_loss_of_real_ddp_to_the_last_bit(tmp_path):
    corpus, tokens = tmp_path / "corpus.npz", np.random.default_rng(0).integers(512, size=5000)
    np.savez(corpus, training_tokens=tokens, validation_tokens=tokens[:200])
    study = [Path(__file__).with_name("study.py"), corpus, "--model=tiny", "--device=cpu"]
    study += ["--optimizers=muon", "--schemes", "rot2", "auto", "--steps=3", "--batch=2"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]

    def losses(*command):
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        printed = subprocess.check_output([sys.executable, *command], env=environment, text=True)
        return [json.loads(line)["loss"] for line in printed.splitlines() if line[0] == "{"]

    simulated = losses(*study, "--ranks=2")
    assert losses(*torchrun, *study) == simulated
    assert len(set(simulated)) == 2
