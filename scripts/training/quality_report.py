"""Prints the tables of the quality study, and draws its loss curves.

pip install matplotlib
python scripts/training/quality_report.py target/training
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

PLOT = Path(__file__).resolve().parents[2] / "docs/pytorch-loss.png"
TITLES = {"text": "Transformer, AdamW", "digits": "Convolutional net, momentum SGD"}
STYLES = {
    "exact": "k-",
    "bf16": "C7:",
    "rot4": "C0--",
    "rot2": "C2-",
    "rot1": "C9-",
    "cntk1": "C3-",
    "powersgd": "C1-",
    "powersgd-warm": "C1--",
}

Runs = dict[int, dict[str, Any]]


def curves(runs: Runs) -> Any:
    """The validation loss, by seed and evaluation."""
    return np.array([list(run["loss"].values()) for run in runs.values()])


def print_table(schemes: dict[str, Runs]) -> None:
    print("| scheme | bytes | final loss, by seed | mean | against exact |")
    print("| --- " * 5 + "|")
    for scheme, runs in schemes.items():
        final = curves(runs)[:, -1]
        exact = curves({seed: schemes["exact"][seed] for seed in runs})[:, -1]
        share = next(iter(runs.values()))["bytes"]
        each = ", ".join(f"{loss:.4f}" for loss in final)
        change = final.mean() / exact.mean() - 1
        print(f"| `{scheme}` | {share:.1%} | {each} | {final.mean():.4f} | {change:+.2%} |")


def main() -> None:
    results: dict[tuple[str, str], Runs] = defaultdict(dict)
    for path in sorted(Path(sys.argv[1]).glob("*.json")):
        run = json.loads(path.read_text())
        results[run["task"], run["scheme"]][run["seed"]] = run
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for column, (task, title) in enumerate(TITLES.items(), 1):
        schemes = {name: results[task, name] for name in STYLES if results[task, name]}
        print(f"\n{title}\n")
        print_table(schemes)
        axes = figure.add_subplot(1, 2, column, title=title, xlabel="step")
        axes.set_ylabel("validation loss, mean of seeds")
        for name, runs in schemes.items():
            steps = [int(step) for step in next(iter(runs.values()))["loss"]]
            axes.plot(steps, curves(runs).mean(axis=0), STYLES[name], label=name)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(PLOT, dpi=90)


if __name__ == "__main__":
    main()
