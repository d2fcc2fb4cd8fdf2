"""Connects the sites of a round, and lets in only those that have the secret."""

import hmac
import secrets
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..._rendezvous import SECRET
from ..._rendezvous.board import Board
from .._private_torch import gloo_group
from .line import Line, gather_directly


class SignedStore(dist.Store):  # type: ignore[name-defined]
    """Gloo finds the other sites' addresses here, so nobody else can put in one of their own."""

    def __init__(self, board: Board, name: str, line: Line) -> None:
        super().__init__()
        self.board, self.name, self.line = board, name, line
        self.known: dict[str, bytes] = {}
        self.own: list[str] = []

    def set(self, key: str, value: Any) -> None:
        self.board.put(self.name + key, value)
        self.known[key] = value
        self.own.append(self.name + key)

    def get(self, key: str) -> bytes:
        while key not in self.known:
            if (value := self.board.get(self.name + key)) is None:
                self.line.pause(0.05)
            else:
                self.known[key] = value
        return self.known[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """A site comes here only between its steps. The line is hung up if one is lost before."""
        for key in keys:
            self.get(key)


def connect_to(line: Line, board: Board, name: str, rank: int, size: int) -> None:
    """Gives the line one more group, whose name is new and alike on all its ranks."""
    store, timeout = SignedStore(board, name, line), timedelta(seconds=board.patience)
    line.add(group := gloo_group(store, rank, size, timeout, board.own_host()))

    def everyones(own: bytes) -> list[bytes]:
        rows = gather_directly(group, torch.frombuffer(bytearray(own), dtype=torch.uint8))
        return [row.tobytes() for row in rows.numpy()]

    # Gloo takes whoever connects first for the site that it expects.
    challenge = b"".join(everyones(secrets.token_bytes(16)))
    expected = [board.key.seal(f"{name} {each}", challenge) for each in range(size)]
    if not hmac.compare_digest(b"".join(everyones(expected[rank])), b"".join(expected)):
        raise PermissionError(f"something connected that does not have {SECRET}")
    for key in store.own:
        board.remove(key)
