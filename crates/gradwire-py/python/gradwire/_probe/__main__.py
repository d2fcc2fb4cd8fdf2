"""Runs one rank of the probe. Rank 0 prints the result, and a failure gets one line."""

import contextlib
import json
import os
import signal
import sys

from . import Settings, launcher, report


def probe(settings: Settings) -> None:
    seat = launcher.find_seat(os.environ)
    # PyTorch takes seconds to load, so a wrong start is refused first.
    from . import cluster, survey

    with cluster.join(seat, settings) as ranks:
        found = survey.measure(ranks, settings.parameters)
    if seat.rank == 0:
        result = report.as_json(found, settings.parameters, settings.step_time)
        text = json.dumps(result, indent=2) if settings.json else report.as_text(result)
        with contextlib.suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), f"{text}\n".encode())


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        probe(Settings(**json.loads(sys.argv[1])))
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print("gradwire:", *str(error).split(), file=sys.stderr, flush=True)
        # An orderly exit could wait for a collective that will never end.
        os._exit(1)


if __name__ == "__main__":
    main()
