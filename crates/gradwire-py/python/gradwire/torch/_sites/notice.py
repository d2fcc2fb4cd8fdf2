"""SIGTERM, which tells a rented machine that it is about to be taken away."""

import os
import signal
import threading
from typing import Any


class Notice:
    """Holds SIGTERM back while the site has a change to hand in, for at most `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.is_given = False
        self._earlier: Any = None
        self._timer = threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGTERM])
        self._timer.daemon, self._process = True, os.getpid()

    def hold_back(self, holds: bool) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if holds and self._earlier is None:
            self._earlier = signal.signal(signal.SIGTERM, self._take) or signal.SIG_DFL
        elif not holds and self._earlier is not None:
            if signal.getsignal(signal.SIGTERM) == self._take:
                signal.signal(signal.SIGTERM, self._earlier)
            self._earlier = None

    def _take(self, *_: Any) -> None:
        # A data loader's workers are forked with this handler.
        if self.is_given or os.getpid() != self._process:
            self.hold_back(False)
            signal.raise_signal(signal.SIGTERM)
        else:
            self.is_given = True
            self._timer.start()

    def pass_on(self) -> None:
        """To the handler that the program had. Without one it exits, through its `finally`s."""
        self._timer.cancel()
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            raise SystemExit(128 + signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
