"""A site's connection to the meeting point. It signs all that it writes, and reads nothing else."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from . import GREETING, SECRET, Key, host_and_port
from .roll import Roll

T = TypeVar("T")
ROLL = "roll"


class Connection(NamedTuple):
    store: TCPStore
    backend: C10dRendezvousBackend
    key: Key
    """Differs for each start of the server, so that what an earlier one held is void."""


class Board:
    """Each call raises an OSError unless it has ended within `patience` seconds, and the next one
    then connects anew. That is a ConnectionRefusedError only if no server is running."""

    def __init__(self, address: str, patience: float) -> None:
        self.address, self.place, self.patience = address, host_and_port(address), patience
        self.key = Key.from_environment()
        self._connection: Connection | None = None

    def own_host(self) -> str:
        """This machine's address on its way to the meeting point."""
        with socket.create_connection(self.place, self.patience) as way:
            return str(way.getsockname()[0])

    def read(self) -> tuple[Roll, Any]:
        """The roll, and a token for `replace`. A roll that is not signed counts as empty."""

        def read(own: Connection) -> tuple[Roll, Any]:
            signed, token = own.backend.get_state() or (b"", None)
            return Roll.from_json(own.key.opened(ROLL, signed)), token

        return self._call(read)

    def replace(self, token: Any, roll: Roll) -> bool:
        """Writes the roll, unless another site has done so since `token` was read."""

        def replace(own: Connection) -> bool:
            outcome = own.backend.set_state(own.key.signed(ROLL, roll.to_json()), token)
            return bool(outcome and outcome[2])

        return self._call(replace)

    def put(self, name: str, value: bytes) -> None:
        self._call(lambda own: own.store.set(name, own.key.signed(name, value)))  # type: ignore[arg-type]

    def get(self, name: str) -> bytes | None:
        return self._call(
            lambda own: (
                own.key.opened(name, own.store.get(name)) if own.store.check([name]) else None
            )
        )

    def remove(self, name: str) -> None:
        self._call(lambda own: own.store.delete_key(name))

    def _connect(self) -> Connection:
        # The store's client would try again and again, and never say that it was refused.
        self.own_host()
        store = TCPStore(*self.place, timeout=timedelta(seconds=self.patience))
        if (start := self.key.opened(GREETING, store.get(GREETING))) is None:
            raise PermissionError(f"{SECRET} differs from that of the rendezvous at {self.address}")
        key = Key(self.key.seal("start", start))
        return Connection(store, C10dRendezvousBackend(store, "gradwire"), key)

    def _call(self, use: Callable[[Connection], T]) -> T:
        """The store's client waits for ever on a silent link, so it gets a thread."""
        outcome: Future[T] = Future()

        def call(own: Connection | None) -> None:
            try:
                self._connection = own = own or self._connect()
                outcome.set_result(use(own))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=call, args=[self._connection], name="gradwire", daemon=True).start()
        if wait([outcome], self.patience).not_done or outcome.exception():
            self._connection = None
        if not outcome.done():
            raise TimeoutError(f"the rendezvous at {self.address} does not answer")
        try:
            return outcome.result()
        except (RendezvousError, RuntimeError) as error:
            raise ConnectionError(f"the rendezvous at {self.address} has gone") from error
