"""`gradwire rendezvous`: serves the meeting point until it is ended."""

import ipaddress
import os
import secrets
import signal
import socket
import sys
import threading

from . import GREETING, SECRET, Key, host_and_port


def serve(address: str) -> None:
    family, *_, place = socket.getaddrinfo(*host_and_port(address), type=socket.SOCK_STREAM)[0]
    host = ipaddress.ip_address(place[0])
    if not host.is_loopback and not os.environ.get(SECRET):
        raise ValueError(
            f"other machines could reach {address}, so set {SECRET} here and on every site, "
            "such as to the output of `openssl rand -hex 32`"
        )
    # PyTorch takes seconds to load, and a port that is open meanwhile would answer nobody.
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    # The store's own socket would listen on every address.
    listener = socket.create_server(place[:2], family=family)
    port = listener.getsockname()[1]
    own = "localhost" if host.is_unspecified else str(host)
    store = TCPStore(own, port, None, True, master_listen_fd=listener.detach())
    greeting = Key.from_environment().signed(GREETING, secrets.token_bytes(16))
    store.set(GREETING, greeting)  # type: ignore[arg-type]
    print(f"listening on {f'[{host}]' if host.version == 6 else host}:{port}", flush=True)
    threading.Event().wait()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The store would print a trace for each site that goes.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    try:
        serve(sys.argv[1])
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"gradwire: cannot serve a rendezvous: {' '.join(str(error).split())}")


if __name__ == "__main__":
    main()
