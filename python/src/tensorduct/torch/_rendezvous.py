"""Makes a group of the ranks of a process group.

They pass their addresses through PyTorch's store. That is not encrypted, so it never sees the key,
and an address that was tampered with only leads to a peer that fails the handshake.
"""

import hashlib
import os
import re
import secrets
import socket
import time
import weakref
from typing import Any, ClassVar

from .. import Endpoint, Group, InvalidInput, TimedOut

ADDRESS_VARIABLE = "TENSORDUCT_ADDRESS"
PORTS_VARIABLE = "TENSORDUCT_PORTS"
TCP_VARIABLE = "TENSORDUCT_TCP"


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
        self.endpoint = Endpoint(ports=_ports(), accept_tcp=_accepts_tcp())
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
        name, addresses = _exchange(store, rank, size, self.address, timeout)
        return Group.join(
            self.endpoint,
            self.listener.address,
            meet=addresses[:rank] + addresses[rank + 1 :],
            size=size,
            rank=rank,
            name=f"torch-{name}",
            timeout=timeout,
            join_timeout=timeout,
        )


def _exchange(
    store: Any, rank: int, size: int, address: str, timeout: float
) -> tuple[str, list[str]]:
    """A name that no other group has had, and each rank's address.

    A store outlives a process group and even its processes, so an entry may be an old one. Each
    entry has a random part, and the entries count only once all ranks have seen the same.
    """
    started = time.monotonic()
    entry_keys = [f"tensorduct/entry/{other}" for other in range(size)]
    store.set(entry_keys[rank], f"{secrets.token_hex(8)} {address}")
    while True:
        awaited = entry_keys
        if store.check(entry_keys):
            entries = store.multi_get(entry_keys)
            name = hashlib.sha256(b"\n".join(entries)).hexdigest()[:16]
            awaited = [f"tensorduct/seen/{name}/{other}" for other in range(size)]
            store.set(awaited[rank], "")
            if store.check(awaited):
                return name, [entry.decode().split(" ", 1)[1] for entry in entries]
        waited = time.monotonic() - started
        if waited > timeout:
            missing = [other for other, key in enumerate(awaited) if not store.check([key])]
            raise TimedOut(f"the ranks {missing} did not join within {timeout:g} s")
        time.sleep(min(0.002 + waited / 10, 0.5))


def _ports() -> tuple[int, int] | None:
    text = os.environ.get(PORTS_VARIABLE, "").strip()
    if not text:
        return None
    found = re.fullmatch(r"([0-9]{1,5})\s*[-:]\s*([0-9]{1,5})", text)
    if not found or not 0 < int(found[1]) <= int(found[2]) < 65536:
        raise InvalidInput(f"{PORTS_VARIABLE} must be a range such as 30050-30099, not {text!r}")
    return int(found[1]), int(found[2])


def _accepts_tcp() -> bool:
    text = os.environ.get(TCP_VARIABLE, "").strip()
    if text not in ("", "0", "1"):
        raise InvalidInput(f"{TCP_VARIABLE} must be 0 or 1, not {text!r}")
    return text == "1"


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
