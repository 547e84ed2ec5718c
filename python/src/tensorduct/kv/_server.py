"""The KV store's server."""

from collections.abc import Mapping
from typing import Literal, Self

from .. import _exit, _native
from .._closing import Closing
from .._cluster import AddressLike, FilePath, local
from .._endpoint import BaseEndpoint
from .._errors import InvalidInput
from .._native import SharedTensor
from ._spec import TableSpec, native_spec

_ACCESS = ("read", "write", "admin")


class Server(Closing):
    """Holds shards of tables until it is closed or dropped. Serving them never needs the GIL."""

    def __init__(self, native: _native.KvServer) -> None:
        self._native = native
        _exit.note_work(native, _native.KvServer.close)

    @classmethod
    def serve(
        cls,
        endpoint: BaseEndpoint,
        address: AddressLike,
        *,
        clients: int,
        snapshot_dir: FilePath | None = None,
        keep_snapshots: int = 3,
        restore: str | None = None,
        server_id: int | None = None,
        servers: int | None = None,
        memory_limit: int | None = None,
        call_memory: int | None = None,
        allow_shutdown: bool = False,
        access: Mapping[str, Literal["read", "write", "admin"]] | None = None,
    ) -> Self:
        """Starts a server whose barriers are over the ranks below `clients`.

        It first restores the snapshot `restore`, as the server `server_id` of `servers` if there
        are several. With `access`, only peers with those certificate names or key fingerprints are
        served, and each level includes those before it. docs/kv.md describes the other settings.
        """
        levels = None
        if access is not None:
            if not set(access.values()) <= set(_ACCESS):
                raise InvalidInput(f"each level of access must be one of {_ACCESS}")
            levels = {name: _ACCESS.index(level) for name, level in access.items()}
        settings = {
            "snapshot_dir": snapshot_dir,
            "keep_snapshots": keep_snapshots,
            "server_id": server_id,
            "servers": servers,
            "memory_limit": memory_limit,
            "call_memory": call_memory,
            "allow_shutdown": allow_shutdown,
            "access": levels,
        }
        future = _native.KvServer.serve(
            endpoint._native, local(address), clients, restore, settings
        )
        return cls(future.run(None))

    @property
    def address(self) -> str:
        """The address that clients connect to."""
        return self._native.address

    def create(
        self, spec: TableSpec, *, shard: tuple[int, int] | None = None
    ) -> SharedTensor | None:
        """Creates a table on this server alone, and returns its memory if it is shared.

        `shard` is this server's id and the number of servers, if each creates its own rows.
        """
        return self._native.create(native_spec(spec), shard).run(None)

    def wait(self, timeout: float | None = None) -> None:
        """Waits until a client asks it to shut down, which needs `allow_shutdown`, and closes."""
        self._native.shutdown_requested().run(timeout)
        self.close()

    def close(self) -> None:
        """Tells every client, and gives calls in flight the endpoint's `shutdown_grace`."""
        self._native.close().run(None)
