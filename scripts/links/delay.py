"""Runs a command on a shaped host, and holds back every frame that the host sends.

    cargo xtask shaped --rate 100mbit --torch python scripts/links/delay.py 50 python SCRIPT

That gives 50 ms each way, and so a round trip of 100 ms. Many kernels lack netem, so this moves the
host's address to a new interface, and relays Ethernet frames between that and the shaped one. TCP
sees the delay as it would on a long link, in its slow start and its windows too.
"""

import argparse
import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time

# Linux's constants, which not every Python names.
ETH_P_ALL, SOL_PACKET, PACKET_VNET_HDR, SO_RCVBUFFORCE = 3, 263, 15, 33
LONGEST_FRAME = 2**17


def ip(arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments.split()], text=True)


def move_address_behind_relay() -> None:
    """Afterwards programs use `near`, whose frames come out at `relay` and no longer at `wire`."""
    (own,) = json.loads(ip("-json -4 address show dev wire"))[0]["addr_info"]
    ip("address flush dev wire")
    # Linux would otherwise answer for the address on `wire` too, and peers would bypass the relay.
    ip("link set dev wire arp off")
    ip("link add name near type veth peer name relay")
    ip("link set dev relay arp off up")
    ip(f"address add {own['local']}/{own['prefixlen']} dev near")
    ip("link set dev near up")


def frames_of(interface: str) -> socket.socket:
    frames = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    # With this header a segment of 64 KB passes as one frame, so that Python can keep up.
    frames.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    frames.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 2**26)
    frames.bind((interface, ETH_P_ALL))
    return frames


def relay(source: socket.socket, target: socket.socket, seconds: float) -> None:
    held: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        while True:
            frame = source.recv(LONGEST_FRAME)
            held.put((time.monotonic() + seconds, frame))

    def send() -> None:
        while True:
            due, frame = held.get()
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            # A frame that the link refuses is lost, as on any link, and TCP sends it again.
            with contextlib.suppress(OSError):
                target.send(frame)

    for work in receive, send:
        threading.Thread(target=work, daemon=True).start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("milliseconds", type=float, help="the delay in each direction")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if os.environ.get("SHAPED_MBIT", "0") == "0" or os.environ.get("LOCAL_WORLD_SIZE") != "1":
        parser.error("run this under `cargo xtask shaped`, with a rate and one rank on each host")
    move_address_behind_relay()
    inside, outside, seconds = frames_of("relay"), frames_of("wire"), options.milliseconds / 1e3
    relay(inside, outside, seconds)
    relay(outside, inside, 0)
    os.environ.update(GLOO_SOCKET_IFNAME="near", NCCL_SOCKET_IFNAME="near")
    status = subprocess.call(["setpriv", "--pdeathsig", "KILL", *options.command])
    # The command's last frames are still held, and the other hosts may be waiting for them.
    time.sleep(1 + 4 * seconds)
    sys.exit(status)


if __name__ == "__main__":
    main()
