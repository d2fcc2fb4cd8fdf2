"""A decoder written from docs/formats.md, against the golden buffers."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

GOLDEN = Path(__file__).parent.parent / "crates/quantize/tests/data/rotated.safetensors"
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


def decode_block(block, b, seed, n):
    scale = float(block[:4].view("<f4")[0])
    integers = block[4:].view(f"<u{min(b, 4)}").astype(np.int64)
    if b == 8:
        codes = integers[128 * (ROW // 4) + COLUMN] >> 8 * (ROW % 4) & 255
    else:
        codes = integers[COLUMN] >> b * ROW & 2**b - 1
    key = mix64(mix64(seed) + (n + 1) * 0x9E3779B97F4A7C15)
    d1, d2 = signs(key % 2**32, INNER, OUTER), signs(key // 2**32, OUTER, INNER)
    t = d1 * (H @ (d2 * (H @ (2 * codes - (2**b - 1))))) / 1024
    return (t * scale + 0.0).astype(np.float32)


@pytest.mark.parametrize("b", [1, 2, 4, 8])
def test_the_documented_decoder_gives_the_same_bits(b):
    golden = load_file(GOLDEN)
    expected = golden[f"rot{b}/decoded"]
    blocks = golden[f"rot{b}/packed"].reshape(-1, 4 + 128 * b)
    decoded = np.concatenate([decode_block(block, b, SEED, n) for n, block in enumerate(blocks)])
    assert len(blocks) == -(-len(expected) // 1024)
    assert decoded[: len(expected)].tobytes() == expected.tobytes()
