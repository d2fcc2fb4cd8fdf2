"""Times real DDP steps, runs `gradwire probe` on the same ranks, and prints the ratios.

    pip install torch ./crates/gradwire-py
    cargo xtask shaped --rate 10gbit,1gbit,100mbit python scripts/links/probe_accuracy.py

The models are those of ddp_speed.py: an MLP, or with `--device gpu` GPT-2 unless the link is under
1 Gbit/s, where its exact step would take 40 seconds. The probe is told only the model's size and
its step time without communication. The script fails if a prediction is off by more than 20%.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from typing import Any

import torch
import torch.distributed as dist
from ddp_speed import Trainer

# The probe's name for each of ddp_speed.py's schemes.
WAYS = {"exact": "ddp", "bf16": "ddp-bf16", "rot4": "ddp-gradwire"}
TOLERANCE = 0.2


def time_steps(on_gpu: bool, batch: int | None) -> tuple[int, dict[str, float]]:
    """Returns the number of parameters, and rank 0's median seconds for each scheme."""
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    mbit = int(os.environ.get("SHAPED_MBIT", 0))
    is_gpt2 = on_gpu and not 0 < mbit < 1000
    trainers = {scheme: Trainer(scheme, batch, is_gpt2, on_gpu) for scheme in ["alone", *WAYS]}
    # DDP rebuilds its buckets in its second step.
    for trainer in trainers.values():
        trainer.steps(2)
    is_slow = 0 < mbit < (2000 if on_gpu else 500)
    turns, in_a_row = (1, 1) if is_slow else (7, 2)
    rows = [[trainer.steps(in_a_row) for trainer in trainers.values()] for _ in range(turns)]
    medians = torch.tensor([statistics.median(column) for column in zip(*rows, strict=True)])
    dist.broadcast(medians, 0)
    dist.destroy_process_group()
    parameters = sum(parameter.numel() for parameter in trainers["alone"].model.parameters())
    return parameters, dict(zip(trainers, medians.tolist(), strict=True))


def probe(device: str, parameters: int, step_time: float) -> Any:
    """Returns the probe's JSON on rank 0, and None on the others."""
    variables = {
        # The store of the timed steps may still be listening on its port.
        "MASTER_PORT": str(int(os.environ["MASTER_PORT"]) + 1),
        "OMP_NUM_THREADS": "1",
        # The probe must find the Python that has run the timed steps.
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    }
    model = [f"--parameters={parameters}", f"--step-time={step_time}"]
    command = ["gradwire", "probe", "--json", f"--device={device}", *model]
    return json.loads(subprocess.check_output(command, env=os.environ | variables) or "null")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--batch", type=int, help="samples for each rank, as in ddp_speed.py")
    options = parser.parse_args()
    torch.set_num_threads(1)
    parameters, seconds = time_steps(options.device == "gpu", options.batch)
    result = probe(options.device, parameters, seconds["alone"])
    if result is None:
        return

    ways = {way["name"]: way for way in result["ways"]}
    print(f"{os.environ.get('SHAPED_MBIT')} Mbit/s, {1e3 * seconds['alone']:.1f} ms alone")
    print(f"links: {result['links']}")
    print("way             traffic ms  overlap  predicted ms  measured ms  ratio")
    measured = {name: seconds[scheme] for scheme, name in WAYS.items()}
    ratios = {name: ways[name]["step_seconds"] / real for name, real in measured.items()}
    for name, way in ways.items():
        traffic = way["seconds_per_billion_parameters"] * parameters / 1e6
        line = f"{name:15} {traffic:10.1f} {way['overlap']:8.2f} {1e3 * way['step_seconds']:13.1f}"
        if name in measured:
            line += f" {1e3 * measured[name]:12.1f} {ratios[name]:6.2f}"
        print(line)
    print(result["recommendation"]["text"], flush=True)
    if any(abs(ratio - 1) > TOLERANCE for ratio in ratios.values()):
        sys.exit(f"a prediction is off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
