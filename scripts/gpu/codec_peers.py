"""Times what PyTorch offers in place of the codecs, to set beside `gradwire bench` on one machine.

    python scripts/gpu/codec_peers.py [--device cpu]

If torchao is installed, its 4-bit quantizer is timed too.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable

import torch

RUNS = 9
ROWS = 2048


def on_gpu(work: Callable[[], object]) -> float:
    """The median of several runs, in milliseconds."""
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(RUNS + 1)]
    for end in ends:
        work()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(ends[i].elapsed_time(ends[i + 1]) for i in range(RUNS)))


def on_cpu(work: Callable[[], object]) -> float:
    times = []
    for _ in range(RUNS + 1):
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def sign_quantizer(
    gradient: torch.Tensor, residual: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One bit a value and one scale a column, with the residual updated in place."""
    values = gradient + residual
    scale = values.abs().mean(dim=1, keepdim=True)
    positive = values >= 0
    residual.copy_(values - torch.where(positive, scale, -scale))
    weights = 2 ** torch.arange(8, device=values.device, dtype=torch.int32)
    return (positive.view(-1, 8) * weights).sum(dim=1).to(torch.uint8), scale


def gpu_peers() -> None:
    gradient = torch.randn(2**28 // ROWS, ROWS, device="cuda")
    residual, output = torch.zeros_like(gradient), torch.empty_like(gradient)
    compiled = torch.compile(sign_quantizer)

    packed, scale = compiled(gradient, residual)
    bits = packed[-ROWS // 8 :, None] >> torch.arange(8, device="cuda") & 1
    decoded = (2.0 * bits.flatten() - 1.0) * scale[-1]
    torch.testing.assert_close(decoded + residual[-1], gradient[-1])

    # As `bf16_compress_hook` does it, for two ranks.
    def to_bf16() -> torch.Tensor:
        return gradient.to(torch.bfloat16).div_(2)

    half = to_bf16()
    torch.testing.assert_close(2 * output.copy_(half)[-1], gradient[-1], rtol=2**-8, atol=0)

    copy = on_gpu(lambda: output.copy_(gradient))
    quantizer = on_gpu(lambda: compiled(gradient, residual))
    there, back = on_gpu(to_bf16), on_gpu(lambda: output.copy_(half))
    share = copy * (12 + 1 / 8) / 8 / quantizer
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, 2^28 f32 values")
    print(f"copy                                {copy:.3f} ms")
    print(f"torch.compile, 1 bit with residual  {quantizer:.3f} ms, {share:.0%} of the ceiling")
    print(f"bf16 hook, to and from              {there:.3f} + {back:.3f} = {there + back:.3f} ms")
    if importlib.util.find_spec("torchao"):
        torchao_peer()


def torchao_peer() -> None:
    """MXFP4: 4-bit floats with a scale for every 32 values, and no rotation."""
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    encode, decode, four_bits = (
        torch.compile(to_mx),
        torch.compile(to_dtype),
        torch.float4_e2m1fn_x2,
    )

    def measure(dtype: torch.dtype) -> None:
        gradient = torch.randn(2**28 // ROWS, ROWS, dtype=dtype, device="cuda")
        scales, codes = encode(gradient, four_bits, 32)
        lost = (decode(codes, scales, four_bits, 32, dtype) - gradient).float()
        error = float(lost.square().mean())
        assert error < 0.02, error
        there = on_gpu(lambda: encode(gradient, four_bits, 32))
        back = on_gpu(lambda: decode(codes, scales, four_bits, 32, dtype))
        print(f"torchao MXFP4, {dtype!s:20} {there:.3f} + {back:.3f} ms, error {error:.4f}")

    measure(torch.float32)
    measure(torch.bfloat16)


def cpu_peers() -> None:
    torch.set_num_threads(1)
    gradient = torch.randn(2**24 // 768, 768)
    operators = torch.ops.quantized
    decoded = operators.embedding_bag_4bit_unpack(operators.embedding_bag_4bit_prepack(gradient))
    torch.testing.assert_close(decoded, gradient, rtol=0, atol=0.4)
    taken = on_cpu(lambda: operators.embedding_bag_4bit_prepack(gradient))
    print(f"PyTorch {torch.__version__}, 2^24 f32 values, one thread")
    print(f"embedding_bag_4bit_prepack, rows of 768  {taken:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    (gpu_peers if parser.parse_args().device == "gpu" else cpu_peers)()
