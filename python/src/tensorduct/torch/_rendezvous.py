"""Makes a group of the ranks of a process group.

They pass their addresses through PyTorch's store. That is not encrypted, so it never sees the key,
and an address that was tampered with only leads to a peer that fails the handshake.
"""

import os
import re
import secrets
import socket
import weakref
from typing import Any, ClassVar

from .. import Endpoint, Group, InvalidInput

ADDRESS_VARIABLE = "TENSORDUCT_ADDRESS"
PORTS_VARIABLE = "TENSORDUCT_PORTS"


class Node:
    """The endpoint and the port that all process groups of this process share."""

    _current: ClassVar["weakref.WeakValueDictionary[int, Node]"] = weakref.WeakValueDictionary()

    def __init__(self, store: Any) -> None:
        host = os.environ.get(ADDRESS_VARIABLE, "").strip().strip("[]") or _own_address(store)
        if host.count(":") == 1:
            raise InvalidInput(
                f"{ADDRESS_VARIABLE} must be a host with no port, not {host!r}; "
                f"{PORTS_VARIABLE} sets the ports"
            )
        is_ipv6 = ":" in host
        self.endpoint = Endpoint(ports=_ports())
        # It keeps the port between one group and the next.
        self.listener = self.endpoint.listen("[::]:0" if is_ipv6 else "0.0.0.0:0")
        port = self.listener.address.rpartition(":")[2]
        self.address = f"[{host}]:{port}" if is_ipv6 else f"{host}:{port}"

    @classmethod
    def get(cls, store: Any) -> "Node":
        """This process's own, which lasts as long as some process group holds it."""
        node = cls._current.get(os.getpid())
        if node is None:
            node = cls._current[os.getpid()] = cls(store)
        return node

    def join(self, store: Any, rank: int, size: int, timeout: float) -> Group:
        """Returns once all ranks have joined."""
        # A store outlives a process group, and the next one may have the same name.
        generation = store.add(f"tensorduct/joins/{rank}", 1)
        keys = [f"tensorduct/{generation}/{other}" for other in range(size)]
        store.set(keys[rank], f"{secrets.token_hex(8)} {self.address}")
        entries = [store.get(key).decode().split(" ", 1) for key in keys]
        return Group.join(
            self.endpoint,
            self.listener.address,
            meet=[address for other, (_, address) in enumerate(entries) if other != rank],
            size=size,
            rank=rank,
            name=f"torch-{entries[0][0]}",
            timeout=timeout,
            join_timeout=timeout,
        )


def _ports() -> tuple[int, int] | None:
    text = os.environ.get(PORTS_VARIABLE, "").strip()
    if not text:
        return None
    found = re.fullmatch(r"([0-9]{1,5})\s*[-:]\s*([0-9]{1,5})", text)
    if not found or not 0 < int(found[1]) <= int(found[2]) < 65536:
        raise InvalidInput(f"{PORTS_VARIABLE} must be a range such as 30050-30099, not {text!r}")
    return int(found[1]), int(found[2])


def _own_address(store: Any) -> str:
    """The address from which this host reaches the store, or else that of its own name."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    host = getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname()
    try:
        found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
        # A name often has an IPv6 address that leads nowhere.
        family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            # This only asks the routing table, and sends nothing.
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        # The others can still be dialled from here, and on one host this is right.
        return "127.0.0.1"
