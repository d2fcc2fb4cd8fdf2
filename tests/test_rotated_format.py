"""A decoder written from docs/formats.md, against the golden buffers."""

import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

GOLDEN = Path(__file__).parent.parent / "crates/quantize/tests/data"
SEED = 0x0123456789ABCDEF

INDEX = np.arange(1024)
ROW, COLUMN = INDEX // 128, INDEX % 128
INNER, OUTER = COLUMN // 4, 4 * ROW + COLUMN % 4
H = 1 - 2 * (np.bitwise_count(INDEX[:, None] & INDEX).astype(np.int64) % 2)


def mix64(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def mix32(x):
    x %= 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def signs(key, word, bit):
    words = np.array([mix32(key + i * 0x9E3779B9) for i in range(32)])
    return 1 - 2 * (words[word] >> bit & 1)


def codes_of(planes, b):
    low = max(size for size in (1, 2, 4) if size <= b)
    integers = np.zeros((128, 8), np.uint8)
    integers[:, :low] = planes[: 128 * low].reshape(128, low)
    integers[:, low:b] = planes[128 * low :].reshape(128, b - low)
    return integers.view("<i8")[COLUMN, 0] >> b * ROW & 2**b - 1


def factors_of(row_codes, n, length):
    c = row_codes[(1024 * n % length + INDEX) // length].astype(np.int64)
    return np.where(c == 0, 0, (4 + (c + 1) % 4) * 2.0 ** ((c + 1) // 4 - 66))


def decode_block(block, b, seed, n, factors=1.0):
    scale = np.float32(float(block[:4].view("<f4")[0]) * factors).astype(np.float64)
    codes = codes_of(block[4 : 4 + 128 * b], b)
    key = mix64(mix64(seed) + (n + 1) * 0x9E3779B97F4A7C15)
    d1, d2 = signs(key % 2**32, INNER, OUTER), signs(key // 2**32, OUTER, INNER)
    t = d1 * (H @ (d2 * (H @ (2 * codes - (2**b - 1))))) / 1024
    return (t * scale + 0.0).astype(np.float32)


def assert_same_bits(blocks, expected):
    assert len(blocks) == -(-expected.size // 1024)
    assert np.concatenate(blocks)[: expected.size].tobytes() == expected.tobytes()


@pytest.mark.parametrize("b", [1, 2, 3, 4, 5, 6, 8])
def test_the_documented_decoder_gives_the_same_bits(b):
    golden = load_file(GOLDEN / "rotated.safetensors")
    golden |= load_file(GOLDEN / "rotated-3-5-6.safetensors")
    blocks = golden[f"rot{b}/packed"].reshape(-1, 4 + 128 * b)
    decoded = [decode_block(block, b, SEED, n) for n, block in enumerate(blocks)]
    assert_same_bits(decoded, golden[f"rot{b}/decoded"])


@pytest.mark.parametrize("b", [1, 2, 3, 4, 5, 6, 8])
def test_the_documented_row_scales_give_the_same_bits(b):
    golden = load_file(GOLDEN / "row-scales.safetensors")
    length = golden[f"rot{b}/values"].shape[-1]
    rows = math.ceil((length - math.gcd(length, 1024) + 1024) / length)
    blocks = golden[f"rot{b}/packed"].reshape(-1, 4 + 128 * b + 4 * math.ceil(rows / 4))
    decoded = [
        decode_block(block, b, SEED, n, factors_of(block[4 + 128 * b :], n, length))
        for n, block in enumerate(blocks)
    ]
    assert_same_bits(decoded, golden[f"rot{b}/decoded"])
