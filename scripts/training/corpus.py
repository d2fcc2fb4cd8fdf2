"""Makes the text that the studies train on, from the Python source on this machine.

    pip install tokenizers
    python scripts/training/corpus.py target/training/small.npz

The text is Python's standard library (PSF licence). With `--megabytes`, the installed packages'
Python follows it, and then their C++ headers. Every twentieth file is held out.
"""

import argparse
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

MOST_FILES_FOR_THE_VOCABULARY = 2000
LARGEST_FILE = 300_000
"""Larger files of packages are mostly generated tables."""


def windows(
    path: Path, context: int, device: torch.device, rows: int = 512
) -> tuple[Tensor, Tensor]:
    """The training tokens, and so many `rows` of validation tokens, in rows of `context + 1`."""
    with np.load(path) as data:
        training, held_out = (
            torch.from_numpy(data[name]).to(device).long().unfold(0, context + 1, context)
            for name in ("training_tokens", "validation_tokens")
        )
    return training, held_out[:: max(len(held_out) // max(rows, 512), 1)][:rows]


def texts(megabytes: float | None) -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in sorted(library.rglob("*.py")) if "site-packages" not in path.parts]
    if megabytes is not None:
        packages = Path(sysconfig.get_path("purelib"))
        found = (path for kind in ("*.py", "*.h") for path in sorted(packages.rglob(kind)))
        paths += (path for path in found if path.stat().st_size <= LARGEST_FILE)
    length = 0
    for path in paths:
        yield (text := path.read_text("utf-8", "replace"))
        length += len(text)
        if megabytes is not None and length > megabytes * 1e6:
            return


def main() -> None:
    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--vocabulary", type=int, default=8192)
    parser.add_argument("--tokenizer", help="the name of a pretrained model, for its vocabulary")
    parser.add_argument("--megabytes", type=float, help="by default, the standard library")
    options = parser.parse_args()
    files = list(texts(options.megabytes))
    training = [text for index, text in enumerate(files) if index % 20]
    if options.tokenizer:
        tokenizer = Tokenizer.from_pretrained(options.tokenizer)
    else:
        tokenizer, stride = (
            ByteLevelBPETokenizer(),
            -(-len(training) // MOST_FILES_FOR_THE_VOCABULARY),
        )
        tokenizer.train_from_iterator(training[::stride], options.vocabulary, show_progress=False)
    tokens = [
        np.concatenate([np.array(file.ids, "int32") for file in tokenizer.encode_batch(part)])
        for part in (training, files[::20])
    ]
    options.file.parent.mkdir(parents=True, exist_ok=True)
    np.savez(options.file, training_tokens=tokens[0], validation_tokens=tokens[1])
    print(f"{len(tokens[0]):,} training and {len(tokens[1]):,} validation tokens")


if __name__ == "__main__":
    main()
