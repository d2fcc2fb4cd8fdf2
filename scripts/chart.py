"""Draws the README's chart from the tables of the manual.

pip install matplotlib
python scripts/chart.py
"""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"

Race = tuple[str, str, str, str, str]
"""The job, then our name and milliseconds, then the peer's."""


def table(page: str, heading: str) -> list[list[str]]:
    """The cells of the table whose first row starts so, with that row."""
    blocks = (DOCS / page).read_text().replace("`", "").split("\n\n")
    header, _, *rows = next(block for block in blocks if block.startswith(heading)).splitlines()
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in [header, *rows]]


def draw(axes: Axes, title: str, races: list[Race]) -> None:
    """Each pair of bars has its own scale."""
    for place, (_, ours, our_time, peer, peer_time) in enumerate(races):
        share = float(our_time.replace(",", "")) / float(peer_time.replace(",", ""))
        bars = axes.barh([place - 0.2, place + 0.2], [share, 1], 0.36, color=["C0", "0.75"])
        axes.bar_label(bars, [f"{ours}: {our_time} ms", f"{peer}: {peer_time} ms"], padding=4)
    axes.set_yticks(range(len(races)), [race[0].replace(", ", ",\n") for race in races])
    axes.set(title=title, xticks=[], xlim=(0, 2.1), ylim=(len(races) - 0.4, -0.6))
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    _, *peers = table("benchmarks.md", "| job | gradwire |")
    draw(left, "Coding 1 GiB of f32 on an H100", [(a, b, c, d, e) for a, b, c, d, e in peers])
    header, *links = table("pytorch.md", "| link | no communication |")
    ours, peer = header.index("rot4"), header.index("bf16 hook")
    races = [(link[0], "rot4", link[ours], header[peer], link[peer]) for link in links]
    draw(right, "A DDP step of GPT-2 on two hosts", races)
    figure.savefig(DOCS / "headline.png", dpi=110)


if __name__ == "__main__":
    main()
