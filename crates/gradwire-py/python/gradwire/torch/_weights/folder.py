"""A folder of updates, which a trainer fills and any number of workers read."""

import os
import re
from collections import defaultdict
from pathlib import Path

WHOLE, CHANGES = "whole", "changes"
NAME = re.compile(rf"(\d+)\.({WHOLE}|{CHANGES})\.(\d+)-of-(\d+)(\.unfinished)?")


def write(folder: Path, number: int, kind: str, index: int, count: int, update: bytearray) -> None:
    """A reader sees all of a file or none."""
    name = f"{number:08}.{kind}.{index}-of-{count}"
    unfinished = folder / f"{name}.unfinished"
    with unfinished.open("wb") as file:
        file.write(update)
        os.fsync(file.fileno())
    unfinished.replace(folder / name)


def _files(folder: Path) -> list[tuple[Path, re.Match[str]]]:
    paths = sorted(folder.iterdir()) if folder.exists() else []
    return [(path, fields) for path in paths if (fields := NAME.fullmatch(path.name))]


def complete(folder: Path) -> dict[tuple[int, str], list[Path]]:
    """By number and kind, the files of each update whose parts are all there."""
    found = defaultdict(list)
    for path, fields in _files(folder):
        if not fields[5]:
            found[int(fields[1]), fields[2], int(fields[4])].append(path)
    return {(n, kind): paths for (n, kind, count), paths in found.items() if len(paths) == count}


def last_number(folder: Path) -> int:
    """Also of an update that was never finished, or 0."""
    return max((int(fields[1]) for _, fields in _files(folder)), default=0)


def clear(folder: Path) -> None:
    """Keeps the last two whole models, since a worker may still be reading the older."""
    wholes = sorted(number for number, kind in complete(folder) if kind == WHOLE)
    for path, fields in _files(folder):
        if len(wholes) > 1 and int(fields[1]) < wholes[-2]:
            path.unlink(missing_ok=True)
