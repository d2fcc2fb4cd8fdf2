"""Tells which sites can reach each other. Gloo could only say that a whole group has failed."""

import contextlib
import enum
import socket
import threading
import time
from collections.abc import Callable, Mapping

Address = tuple[str, int]


class Answer(enum.Enum):
    HERE = "it answers"
    GONE = "its process has ended"
    SILENT = "it hangs, or is cut off"


class Door:
    """A port that gives each caller the site's name, as long as the site is awake."""

    def __init__(self, host: str, name: str, is_awake: Callable[[], bool]) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self.address: Address = self._listener.getsockname()[:2]
        threading.Thread(target=self._serve, args=[name, is_awake], daemon=True).start()

    def _serve(self, name: str, is_awake: Callable[[], bool]) -> None:
        while self._listener.fileno() >= 0:
            with contextlib.suppress(OSError), self._listener.accept()[0] as caller:
                caller.sendall(name.encode() * is_awake())

    def close(self) -> None:
        # To close it would not end the thread's wait for a caller.
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Knocks:
    """Knocks at doors in the background, each for at most `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._answers: dict[str, Answer] = {}
        self._busy: set[str] = set()

    def at(self, doors: Mapping[str, Address]) -> dict[str, Answer]:
        """The latest answers of these sites, as far as there are any yet."""
        for name in doors.keys() - self._busy:
            self._busy.add(name)
            threading.Thread(target=self._knock, args=[name, doors[name]], daemon=True).start()
        return {name: self._answers[name] for name in doors if name in self._answers}

    def _knock(self, name: str, address: Address) -> None:
        try:
            with socket.create_connection(address, self._patience) as door:
                heard = door.recv(len(name))
            # Another process may have been given the port.
            answer = {name.encode(): Answer.HERE, b"": Answer.SILENT}.get(heard, Answer.GONE)
        except OSError as error:
            answer = Answer.GONE if isinstance(error, ConnectionRefusedError) else Answer.SILENT
        self._answers[name] = answer
        time.sleep(self._patience / 4)
        self._busy.remove(name)
