"""How a job's nodes find each other. The first one listens, and the others try each address that it may have."""

import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from prefect_finetune.errors import TargetError

_CONNECT_SECONDS = 5


@dataclass(frozen=True)
class Rendezvous:
    """One node's part in a torchrun of several."""

    node: int
    address: str
    """Of the first node."""
    own_address: str
    port: int = 0

    @property
    def interface(self) -> str | None:
        """Left to themselves, gloo and NCCL may choose one that the other nodes cannot reach."""
        found = (name for name, own in psutil.net_if_addrs().items() if self.own_address in (a.address for a in own))
        return next(found, None)


def own_addresses(hint: str | None) -> list[str]:
    """`hint` is the name that a scheduler or a user has for this machine."""
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    interfaces = psutil.net_if_addrs()
    names = [name for name in chosen if name in interfaces] or interfaces
    found = [each.address for name in names for each in interfaces[name] if each.family == socket.AF_INET]
    inner = [address for address in found if ipaddress.ip_address(address).is_loopback]
    return list(dict.fromkeys([*filter(None, [hint]), *([a for a in found if a not in inner] or inner)]))


def listen(port: int) -> socket.socket:
    """Port 0 is any free one."""
    try:
        return socket.create_server(("", port))
    except OSError as error:
        raise TargetError(f"The port {port} cannot be used ({error.strerror}). Change the target's port.") from None


def accept(server: socket.socket, token: str, peers: int, keep_waiting: Callable[[], bool]) -> Rendezvous | None:
    server.settimeout(0.5)
    address = ""
    while peers and keep_waiting():
        with suppress(OSError), server.accept()[0] as peer:
            peer.settimeout(_CONNECT_SECONDS)
            if peer.recv(len(token), socket.MSG_WAITALL) == token.encode():
                peer.sendall(b"+")
                address = peer.getsockname()[0]
                peers -= 1
    return None if peers else Rendezvous(0, address, address)


def connect(node: int, addresses: list[str], port: int, token: str) -> Rendezvous:
    """The token tells the first node from whatever else has one of its addresses here, such as a Docker bridge."""
    failures = []
    for address in addresses:
        try:
            with socket.create_connection((address, port), _CONNECT_SECONDS) as host:
                host.sendall(token.encode())
                if host.recv(1) == b"+":
                    return Rendezvous(node, host.getpeername()[0], host.getsockname()[0])
            failures.append(f"{address}: something else answers")
        except OSError as error:
            failures.append(f"{address}: {error.strerror or error}")
    raise TargetError(
        f"{socket.gethostname()} cannot reach the job's first node on port {port} ({'; '.join(failures)}). "
        "Let the nodes reach each other on all TCP ports."
    )
