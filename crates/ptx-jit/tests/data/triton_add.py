"""Prints the PTX of a small Triton kernel. It needs no GPU."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def add(x, out, factor, n, negate, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index, mask=index < n) + factor
    tl.store(out + index, tl.where(negate, -value, value), mask=index < n)


types = {"x": "*fp32", "out": "*fp32", "factor": "fp32", "n": "i32", "negate": "i1"}
source = triton.compiler.ASTSource(add, {**types, "BLOCK": "constexpr"}, {"BLOCK": 128})
kernel = triton.compile(source, GPUTarget("cuda", 80, 32), {"ptx_version": 80})
print(kernel.asm["ptx"], end="")
