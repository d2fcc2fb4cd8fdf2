"""The lossless codec on a GPU, in GB of bf16 weights a second, beside a copy of those weights.

Each call is timed on the host, with its wait for the packed size or for the check of the bytes.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import gradwire
import torch

VALUES = 2**28
STEPS = {"1% changed": 2.3e-7, "12% changed": 5e-6, "60% changed": 7.5e-5, "no base": 0}
"""The RMS of a step, for weights with an RMS of 0.02."""


def rate(work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    times = []
    for _ in range(7):
        before()
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return 2 * VALUES / statistics.median(times) / 1e9


def main() -> None:
    torch.manual_seed(0)
    weights = 0.02 * torch.randn(VALUES, device="cuda")
    old, out = weights.bfloat16(), weights.bfloat16()
    print(f"{torch.cuda.get_device_name()}: a copy takes {rate(lambda: out.copy_(old)):.0f} GB/s")
    print("step          changed   bits  encode  apply")
    for name, size in STEPS.items():
        new, base = (weights + size * torch.randn_like(weights)).bfloat16(), old if size else None
        encode = partial(gradwire.encode, new, "lossless", base=base)
        packed = encode()
        apply = partial(gradwire.decode, packed, out=out, base=out if size else None)
        out.copy_(old if size else -old)
        assert torch.equal(apply().view(torch.int16), new.view(torch.int16))
        changed, bits = (new != old).float().mean(), 8 * len(packed.data) / VALUES
        speeds = f"{rate(encode):7.0f} {rate(apply, lambda: out.copy_(old)):6.0f}"
        print(f"{name:13} {changed:7.1%} {bits:6.3f} {speeds}")


if __name__ == "__main__":
    main()
