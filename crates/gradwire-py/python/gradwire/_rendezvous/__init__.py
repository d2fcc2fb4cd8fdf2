"""Where sites that come and go find each other. It knows nothing of training.

The meeting point is the store of PyTorch's elastic rendezvous. It holds one record, the roll, and
its atomic compare-and-set alone decides which sites are the job.
"""

import hashlib
import hmac
import os
from typing import NamedTuple
from urllib.parse import urlsplit

SECRET = "GRADWIRE_SECRET"
GREETING = "gradwire 1"
"""The key under which the server shows that it has the secret. It names the protocol's version."""
SEAL_BYTES = 32


def host_and_port(address: str) -> tuple[str, int]:
    if not isinstance(address, str):
        raise TypeError(f"rendezvous must be a string, not {type(address).__name__}")
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f"a rendezvous is named as HOST:PORT, such as 10.8.0.1:29400, not {address!r}")


class Key(NamedTuple):
    """Signs values. The name of a value is signed with it, so it cannot serve as another."""

    secret: bytes

    @staticmethod
    def from_environment() -> "Key":
        """Stretched, since anyone who sees a signature can test guesses against it."""
        secret = os.fsencode(os.environ.get(SECRET, ""))
        return Key(hashlib.scrypt(secret, salt=b"gradwire", n=2**14, r=8, p=1))

    def seal(self, name: str, value: bytes) -> bytes:
        return hmac.digest(self.secret, name.encode() + b"\0" + value, "sha256")

    def signed(self, name: str, value: bytes) -> bytes:
        return self.seal(name, value) + value

    def opened(self, name: str, signed: bytes) -> bytes | None:
        """The value, if this key has signed it."""
        seal, value = signed[:SEAL_BYTES], signed[SEAL_BYTES:]
        return value if hmac.compare_digest(seal, self.seal(name, value)) else None
