"""Makes the sample of real gradients that `gradwire compare` embeds.

It takes one backward pass of distilgpt2 (Hugging Face, Apache-2.0) over the text of the Apache
licence, and keeps whole rows, so that CNTK's codecs see columns of their real length. Biases and
norms are left out: beside a few rows of each matrix, they would make up most of the sample's norm.

    pip install torch transformers safetensors
    python scripts/make_sample.py
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "crates/gradwire/data/sample.safetensors"
MODEL = "distilbert/distilgpt2"
SEQUENCES, TOKENS = 8, 256
DENSE_ROWS = {
    "h.0.attn.c_attn.weight": 16,
    "h.2.mlp.c_fc.weight": 12,
    "h.3.attn.c_proj.weight": 32,
    "h.5.mlp.c_proj.weight": 48,
}
EMBEDDING, EMBEDDING_ROWS = "wte.weight", 128


def gradients() -> dict[str, torch.Tensor]:
    text = " ".join((ROOT / "LICENSE-APACHE").read_text(encoding="utf-8").split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    starts = torch.linspace(0, len(tokens) - TOKENS, SEQUENCES).long().tolist()
    batch = torch.tensor([tokens[start : start + TOKENS] for start in starts])
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    model(batch, labels=batch).loss.backward()
    return {name: weight.grad for name, weight in model.transformer.named_parameters()}


def typical_rows(matrix: torch.Tensor, count: int) -> torch.Tensor:
    """Rows at evenly spaced quantiles of the norm, in their own order.

    The few tokens in a batch hold nearly all of an embedding's gradient. Rows taken at random
    could miss them all.
    """
    ranks = ((torch.arange(count) + 0.5) * len(matrix) / count).long()
    return matrix[matrix.norm(dim=1).argsort(stable=True)[ranks].sort().values]


def main() -> None:
    full = gradients()
    rows = {**DENSE_ROWS, EMBEDDING: EMBEDDING_ROWS}
    sample = {name: typical_rows(full[name], count) for name, count in rows.items()}
    source = f"gradients of {MODEL} (Apache-2.0), by scripts/make_sample.py"
    save_file(sample, OUTPUT, metadata={"source": source})
    for name, tensor in sample.items():
        squares = tensor.flatten().square().sort(descending=True).values
        share = squares[: len(squares) // 50].sum() / squares.sum()
        print(f"{name} {list(tensor.shape)}: the largest 2% hold {share:.0%} of the squared norm")
    print(f"{OUTPUT.stat().st_size} bytes")


if __name__ == "__main__":
    main()
