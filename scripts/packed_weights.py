"""Measures what `gradwire pack` and `unpack` do to a language model's perplexity.

    pip install torch transformers ./crates/gradwire-py
    python scripts/packed_weights.py

The model is SmolLM2-135M (Hugging Face, Apache-2.0), and the text is the start of Newton's Opticks.
docs/losses.md has its figures.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = Path(__file__).resolve().parent.parent / "crates/grad-reduce/examples/train/opticks.txt"
SEQUENCES, TOKENS = 6, 512
CODECS = ["rot8", "rot6", "rot5", "rot4", "cntk8", "cntk4"]


def round_trip(weights: Path, codec: str, seed: int) -> tuple[dict[str, torch.Tensor], int, str]:
    """Returns the unpacked tensors, the packed file's size, and the error that `pack` printed."""
    with tempfile.TemporaryDirectory() as folder:
        packed, restored = Path(folder, "packed"), Path(folder, "restored.safetensors")
        pack = ["gradwire", "pack", str(weights), str(packed), f"--codec={codec}", f"--seed={seed}"]
        said = subprocess.check_output(pack, stderr=subprocess.STDOUT, text=True)
        subprocess.run(["gradwire", "unpack", packed, restored], check=True, capture_output=True)
        return load_file(restored), packed.stat().st_size, re.findall(r"error ([\d.e-]+)", said)[0]


@torch.inference_mode()
def perplexity(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    losses = [model(row[None], labels=row[None]).loss for row in tokens]
    return float(torch.stack(losses).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("codecs", nargs="*", default=CODECS)
    parser.add_argument("--seeds", type=int, default=2, help="runs of each `rot` codec")
    options = parser.parse_args()

    weights = Path(hf_hub_download(MODEL, "model.safetensors"))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = TEXT.read_text()[: 8 * SEQUENCES * TOKENS]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(text))
    tokens = tokens[: SEQUENCES * TOKENS].view(SEQUENCES, TOKENS)

    original = perplexity(model, tokens)
    print("| codec | MB | error that `pack` prints | perplexity, by seed | mean rise |")
    print("| --- | ---: | ---: | ---: | ---: |")
    print(f"| not packed | {weights.stat().st_size / 1e6:.0f} | | {original:.2f} | |")
    for codec in options.codecs:
        results = []
        for seed in range(options.seeds if codec.startswith("rot") else 1):
            tensors, size, error = round_trip(weights, codec, seed)
            # The head shares the embedding's weights, so the file does not hold it.
            model.load_state_dict(
                {"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors
            )
            results.append(perplexity(model, tokens))
        rise = sum(results) / len(results) / original - 1
        listed = ", ".join(f"{result:.2f}" for result in results)
        print(f"| `{codec}` | {size / 1e6:.0f} | {error} | {listed} | {rise:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
