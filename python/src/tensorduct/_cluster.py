"""Keys, addresses, peers, host files and ranks."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from . import _native
from ._errors import InvalidInput

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Address:
    """A server's address, and the name that its certificate must have in place of the host's."""

    address: str
    name: str


AddressLike = str | tuple[str, int] | Address
Addresses = AddressLike | Iterable[AddressLike]


@dataclass(frozen=True)
class Peer:
    """Who is at the other end of a connection."""

    address: str
    names: list[str]
    """The names in its certificate."""
    key_fingerprint: str | None
    """Which cluster key it holds, unless it has a certificate of its own."""


@dataclass(frozen=True)
class Hosts:
    """The addresses in a host file."""

    servers: list[str]
    clients: list[str]

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Reads a host file, or DGL's `ip_config.txt`."""
        return cls(*_native.load_hosts(path))


@dataclass(frozen=True)
class Rank:
    """This process's place in a job."""

    rank: int
    world_size: int
    local_rank: int | None

    @classmethod
    def from_env(cls) -> Self:
        """Reads it from what torchrun, MPI or Slurm has set."""
        return cls(*_native.rank_from_env())


def generate_key(path: FilePath) -> str:
    """Writes a new cluster key for every node to share, and returns its fingerprint."""
    return _native.generate_key(path)


def target(address: AddressLike) -> tuple[str, str | None]:
    """An address, and the name to expect there, as the native module takes them."""
    match address:
        case str():
            return address, None
        case Address():
            return address.address, address.name
        case (str(host), int(port)):
            return (f"[{host}]:{port}" if ":" in host else f"{host}:{port}"), None
    raise InvalidInput(f'an address is "host:port" or (host, port), not {address!r}')


def local(address: AddressLike) -> str:
    """An address to listen on."""
    return target(address)[0]


def targets(addresses: Addresses) -> list[tuple[str, str | None]]:
    """One address or several, as a list."""
    match addresses:
        case str() | Address() | (str(), int()):
            return [target(addresses)]  # type: ignore[arg-type]
    return [target(address) for address in addresses]


def numbered(
    addresses: Addresses | Mapping[int, AddressLike],
) -> list[tuple[int, tuple[str, str | None]]]:
    """Addresses by id. Those of a list have their places as their ids."""
    if isinstance(addresses, Mapping):
        return [(number, target(address)) for number, address in addresses.items()]
    return list(enumerate(targets(addresses)))
