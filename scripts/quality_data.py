"""Makes the data of the quality study, from what is on this machine.

The text is the source of Python's standard library (PSF licence), with every twentieth file held
out. The images are scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak).

    pip install tokenizers scikit-learn
    python scripts/quality_data.py target/quality
"""

import sys
import sysconfig
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from tokenizers import ByteLevelBPETokenizer

VOCABULARY = 8192


def main() -> None:
    library = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in sorted(library.rglob("*.py")) if "site-packages" not in path.parts]
    texts = [path.read_text("utf-8", "replace") for path in paths]
    training = [text for index, text in enumerate(texts) if index % 20]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(training, vocab_size=VOCABULARY, show_progress=False)
    tokens = [
        np.concatenate([np.array(file.ids, "int16") for file in tokenizer.encode_batch(files)])
        for files in (training, texts[::20])
    ]

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        folder / "data.npz",
        training_tokens=tokens[0],
        validation_tokens=tokens[1],
        images=digits.images[order].astype("uint8"),
        labels=digits.target[order].astype("uint8"),
    )
    print(f"{len(tokens[0]):,} training and {len(tokens[1]):,} validation tokens")


if __name__ == "__main__":
    main()
