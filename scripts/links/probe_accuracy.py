"""Times real steps of each way to train, and compares them with what `gradwire probe` predicts.

    pip install torch ./crates/gradwire-py
    cargo xtask shaped --rate 1gbit,100mbit --hosts 2,2 python scripts/links/probe_accuracy.py

The models are those of ddp_speed.py: an MLP, or with `--device gpu` GPT-2 unless the link is under
1 Gbit/s, where its exact step would take 40 seconds. The probe is told only the model's size and
its step time without communication. The script fails if a prediction is off by more than 20%.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
from typing import Any

import ddp_speed
import gradwire.torch
import torch
import torch.distributed as dist
from host_bytes import meshes
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

# ddp_speed.py's scheme for each of the probe's ways under DDP.
SCHEMES = {"alone": "alone", "ddp": "exact", "ddp-bf16": "bf16", "ddp-gradwire": "rot4"}
TOLERANCE, DILOCO_EVERY = 0.2, 20


class Way(ddp_speed.Trainer):
    """Trains with AdamW in one of the probe's ways."""

    def wrapped(self, module: Any, way: str) -> nn.Module:
        layout, mesh_of = way.partition("-")[0].upper(), meshes_on(next(module.parameters()).device)
        if layout in mesh_of:
            policy = MixedPrecisionPolicy(
                torch.bfloat16, torch.float32 if layout == "HSDP" else None
            )
            for part in [*(module.blocks[:-1] if hasattr(module, "blocks") else module), module]:
                fully_shard(part, mesh=mesh_of[layout], mp_policy=policy)
            if way.endswith("gradwire"):
                gradwire.torch.compress(module)
        self.optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4, fused=True)
        if way == "diloco":
            site, sites = (mesh_of["HSDP"].get_group(name) for name in ("shard", "replicate"))
            module = DistributedDataParallel(
                module, process_group=site, gradient_as_bucket_view=True
            )
            gradwire.torch.DiLoCo(module, self.optimizer, every=DILOCO_EVERY, process_group=sites)
        model: nn.Module = super().wrapped(module, SCHEMES[way]) if way in SCHEMES else module
        return model


@functools.cache
def meshes_on(device: torch.device) -> dict[str, DeviceMesh]:
    return meshes(device.type)


def seconds_a_step(way: str, batch: int | None, on_gpu: bool) -> tuple[int, float]:
    """Returns the number of parameters too."""
    mbit = int(os.environ.get("SHAPED_MBIT", 0))
    trainer = Way(way, batch, on_gpu and not 0 < mbit < 1000, on_gpu)
    is_slow = 0 < mbit < (2000 if on_gpu else 500) and way != "alone"
    turns, in_a_row = (5, DILOCO_EVERY) if way == "diloco" else (3, 1) if is_slow else (7, 2)
    # DDP rebuilds its buckets in its second step, and DiLoCo's first exchanges begin late.
    trainer.steps(max(in_a_row, 2))
    seconds = torch.tensor(statistics.median(trainer.steps(in_a_row) for _ in range(turns)))
    dist.broadcast(seconds, 0)
    return sum(each.numel() for each in trainer.model.parameters()), float(seconds)


def time_steps(on_gpu: bool, batch: int | None) -> tuple[int, dict[str, float]]:
    """Returns the number of parameters, and rank 0's seconds for each way that the probe offers."""
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    ways = [*SCHEMES, "fsdp2", "fsdp2-gradwire", "diloco"]
    ways += ["hsdp", "hsdp-gradwire"] * (int(os.environ["LOCAL_WORLD_SIZE"]) > 1)
    timed = {way: seconds_a_step(way, batch, on_gpu) for way in ways}
    dist.destroy_process_group()
    return timed["alone"][0], {way: seconds for way, (_, seconds) in timed.items()}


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
    parser.add_argument("--small", action="store_true", help="an MLP of 1M, for a very slow link")
    options = parser.parse_args()
    if options.small:
        ddp_speed.WIDTH, ddp_speed.LAYERS = 512, 4
    torch.set_num_threads(1)
    if options.device == "gpu":
        torch.cuda.set_device(0)
        # A mesh keeps to a GPU that is in use.
        torch.cuda.init()
    parameters, seconds = time_steps(options.device == "gpu", options.batch)
    result = probe(options.device, parameters, seconds["alone"])
    if result is None:
        return

    ways = {way["name"]: way for way in result["ways"]}
    print(f"{os.environ.get('SHAPED_MBIT')} Mbit/s, {1e3 * seconds['alone']:.1f} ms alone")
    print(f"links: {result['links']}")
    print("way             traffic ms  overlap  predicted ms  measured ms  ratio")
    ratios = {name: way["step_seconds"] / seconds[name] for name, way in ways.items()}
    for name, way in ways.items():
        traffic = way["seconds_per_billion_parameters"] * parameters / 1e6
        line = f"{name:15} {traffic:10.1f} {way['overlap']:8.2f} {1e3 * way['step_seconds']:13.1f}"
        print(f"{line} {1e3 * seconds[name]:12.1f} {ratios[name]:6.2f}")
    print(result["recommendation"]["text"], flush=True)
    if any(abs(ratio - 1) > TOLERANCE for ratio in ratios.values()):
        sys.exit(f"a prediction is off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
