"""Network namespaces, so that nothing measured can reach a real network or be reached from one."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

BRIDGE_ADDRESS = "10.77.0.254"


def ip(arguments: str, prefix: tuple[str, ...] = ()) -> None:
    subprocess.run([*prefix, "ip", *arguments.split()], check=True)


def detach(mountpoint: Path) -> None:
    """Without looking at it, which a dead node's mount would fail. There may be no mount."""
    command = ["umount", "--lazy", "--no-canonicalize", str(mountpoint)]
    subprocess.run(command, stderr=subprocess.DEVNULL, check=False)


def loopback_bytes() -> int:
    return int(Path("/proc/thread-self/net/dev").read_text().split(" lo:")[1].split()[0])


@dataclass
class Host:
    address: str
    cable: str
    # Runs a command on this host.
    prefix: tuple[str, ...]

    def cut_off(self) -> None:
        """Its link stays up, so packets vanish and neither end is told."""
        ip(f"link set {self.cable} nomaster")

    def connect(self) -> None:
        ip(f"link set {self.cable} master switch up")


@contextmanager
def bridged_hosts(folder: Path, count: int) -> Iterator[list[Host]]:
    """The benchmark itself is on their bridge too, at `BRIDGE_ADDRESS`."""
    with ExitStack() as stack:
        # Otherwise it borrows a port's hardware address, which changes when that port is cut off.
        ip("link add name switch address 02:00:00:00:00:fe up type bridge")
        stack.callback(ip, "link delete switch")
        ip(f"address add {BRIDGE_ADDRESS}/24 dev switch")
        hosts = []
        for number in range(1, count + 1):
            handle = folder / f"network-{number}"
            handle.touch()
            subprocess.run(["unshare", f"--net={handle}", "true"], check=True)
            stack.callback(detach, handle)
            host = Host(f"10.77.0.{number}", f"cable{number}", ("nsenter", f"--net={handle}"))
            ip(
                f"link add name eth0 up type veth peer {host.cable} netns {os.getpid()}",
                host.prefix,
            )
            stack.callback(ip, f"link delete {host.cable}")
            ip(f"address add {host.address}/24 dev eth0", host.prefix)
            ip("link set lo up", host.prefix)
            host.connect()
            hosts.append(host)
        yield hosts
