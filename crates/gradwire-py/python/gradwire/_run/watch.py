"""Prints a notice when the command of `gradwire run` has ended, unless a job has removed it.

`gradwire run` has become the command, so this script alone can tell that no job ever began. Its
input is a pipe that the command holds open, and its argument is the notice's file.
"""

import contextlib
import os
import select
import sys


def main(notice: str) -> None:
    # The command must not find a child that it did not start, nor share its signals with one.
    if os.fork():
        return
    os.setsid()
    # An inherited file may be a lock, such as one of gpu-select's.
    os.closerange(3, 2**16)
    while os.path.exists(notice) and not select.select([0], [], [], 0.5)[0]:
        pass
    with contextlib.suppress(OSError), open(notice, "rb") as text:
        os.remove(notice)
        os.write(2, text.read())


if __name__ == "__main__":
    main(sys.argv[1])
