"""Runs the manual's WireGuard recipe: two sites, each behind a NAT of its own, and a public hub.

    cargo xtask shaped --rate loopback --ranks 1 --torch python scripts/links/sites_wireguard.py

It needs root, nftables, wireguard-tools, and wireguard-go unless the kernel has WireGuard. It fails
unless the sites cannot reach each other directly, and end with the same weights through the tunnel.
"""

import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from sites_chaos import train
from sites_hosts import PORT, Host, Log, Network, ip, leave_the_machines_network, serve_quietly

MANUAL = Path(__file__).parents[2] / "docs/diloco.md"


def behind(router: Host, number: int) -> Host:
    host = Host(f"site{number}")
    ip(f"link add name lan netns {router.holder.pid} type veth peer wire netns {host.holder.pid}")
    for each, name, last in (router, "lan", 1), (host, "wire", 2):
        each.run(f"ip address add 192.168.{number}.{last}/24 dev {name}")
        each.run(f"ip link set dev {name} up")
    host.run(f"ip route add default via 192.168.{number}.1")
    router.run("sysctl -q net.ipv4.ip_forward=1")
    router.run("nft add table nat ; add chain nat out { type nat hook postrouting priority 100 ; }")
    router.run("nft add rule nat out oifname wire masquerade")
    return host


def wg(command: str, given: str = "") -> str:
    return subprocess.check_output(["wg", command], input=given, text=True).strip()


def main() -> None:
    leave_the_machines_network()
    network = Network(2)
    hub, sites = network.meeting_point, [behind(r, n) for n, r in enumerate(network.sites, 2)]
    knock = [*sites[0].enter, "timeout", "2", "bash", "-c", ": > /dev/tcp/192.168.3.2/9"]
    assert b"refused" not in subprocess.run(knock, capture_output=True, check=False).stderr

    on_hub, on_site = re.findall(r"```ini\n(.*?)```", MANUAL.read_text(), re.S)
    keys = {name: wg("genkey") for name in ("HUB", "SITE_2", "SITE_3")}
    names = {f"{name}_PRIVATE_KEY": key for name, key in keys.items()}
    names |= {f"{name}_PUBLIC_KEY": wg("pubkey", key) for name, key in keys.items()}
    names["HUB_PUBLIC_ADDRESS"] = network.address.split(":")[0]
    texts = on_hub, on_site, on_site.replace("SITE_2", "SITE_3").replace("8.0.2/", "8.0.3/")
    with tempfile.TemporaryDirectory() as folder:
        # The hosts share wireguard-go's folder of sockets, so their interfaces' names differ.
        files = [Path(folder, f"gw{os.getpid()}-{index}.conf") for index in range(3)]
        try:
            for host, file, text in zip([hub, *sites], files, texts, strict=True):
                file.touch(0o600)
                file.write_text(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text))
                host.run(f"wg-quick up {file}")
            log, address = Log(Path(folder, "log")), f"10.8.0.1:{PORT}"
            hub.start(serve_quietly, address)
            runs = [
                site.start(train, log, address, n, n, 300, 0.01, 2) for n, site in enumerate(sites)
            ]
            deadline = time.monotonic() + 300
            for each in runs:
                each.join(deadline - time.monotonic())
            losses = [entry["loss"] for entry in log.news() if "loss" in entry]
            assert len(losses) == 2 and losses[0] == losses[1], losses
            hub.run(f"wg show {files[0].stem} transfer")
            print(f"both sites end with a loss of {losses[0]:.4f}")
        finally:
            for host, file in zip([hub, *sites], files, strict=True):
                subprocess.run([*host.enter, "wg-quick", "down", file], check=False)


if __name__ == "__main__":
    main()
