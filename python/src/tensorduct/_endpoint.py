"""Endpoints and listeners, with calls that block."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from . import _exit, _housekeeping, _native
from ._closing import Closing
from ._cluster import AddressLike, FilePath, Peer, local, target
from ._errors import InvalidInput, NotFound
from ._pipe import Pipe
from ._stats import Health, Ping, Stats

KEY_VARIABLE = "TENSORDUCT_KEY_FILE"


class BaseEndpoint:
    """What `Endpoint` and `aio.Endpoint` share. Either serves wherever an endpoint is asked for."""

    def __init__(
        self,
        key_file: FilePath | None = None,
        *,
        cert_file: FilePath | None = None,
        cert_key_file: FilePath | None = None,
        ca_file: FilePath | None = None,
        crl_file: FilePath | None = None,
        follow_files: bool = True,
        disconnect_untrusted: bool = False,
        allow: Sequence[str] | None = None,
        liveness: float = 20.0,
        connect_timeout: float = 30.0,
        idle_timeout: float = 60.0,
        shutdown_grace: float = 5.0,
        ports: tuple[int, int] | None = None,
        lanes: int | None = None,
        threads: int | None = None,
        shared_memory: bool = True,
        accept_tcp: bool = False,
        connect_over: Literal["udp", "tcp"] | None = None,
        congestion: Literal["model", "cubic"] = "model",
        memory_budget: int | None = None,
        endpoint_memory_budget: int | None = None,
        queue_bytes: int | None = None,
        max_pipes: int | None = None,
        max_connections: int | None = None,
        socket_buffer: int | None = None,
        max_message_bytes: int | None = None,
        max_tensors: int | None = None,
        max_metadata_bytes: int | None = None,
    ) -> None:
        """Reads the credentials, and starts the network's `threads`.

        The credentials are the cluster key in `key_file`, which defaults to $TENSORDUCT_KEY_FILE,
        or else three PEM files: a certificate, its private key, and the authorities to trust.
        `crl_file` holds revocation lists. With `follow_files`, a change of any of them is taken up
        within 10 s, as by `set_credentials`.

        `allow` lists the only peers to accept, by a name in their certificate or by their key's
        fingerprint. `liveness` is how many seconds a peer may be silent. `ports` is the first and
        the last UDP port to use. By default there is a thread for every two cores, up to 8, and as
        many `lanes` as help. With `accept_tcp`, its ports also take clients whose UDP is blocked.
        docs/pipes.md describes the other settings.
        """
        if congestion not in ("model", "cubic"):
            raise InvalidInput(f'congestion must be "model" or "cubic", not {congestion!r}')
        settings: dict[str, Any] = {
            "allow": allow,
            "disconnect_untrusted": disconnect_untrusted,
            "liveness": liveness,
            "connect_timeout": connect_timeout,
            "idle_timeout": idle_timeout,
            "shutdown_grace": shutdown_grace,
            "ports": ports,
            "lanes": lanes,
            "shared_memory": shared_memory,
            "accept_tcp": accept_tcp,
            "connect_over": connect_over,
            "memory_budget": memory_budget,
            "endpoint_memory_budget": endpoint_memory_budget,
            "queue_bytes": queue_bytes,
            "max_pipes": max_pipes,
            "max_connections": max_connections,
            "socket_buffer": socket_buffer,
            "max_message_bytes": max_message_bytes,
            "max_tensors": max_tensors,
            "max_metadata_bytes": max_metadata_bytes,
        }
        files = _own_files(key_file, cert_file, cert_key_file, ca_file), crl_file, follow_files
        self._native = _native.Endpoint(files, threads, congestion == "cubic", settings)
        _housekeeping.start()
        _exit.watch_for_exit()

    def set_credentials(
        self,
        key_file: FilePath | None = None,
        *,
        cert_file: FilePath | None = None,
        cert_key_file: FilePath | None = None,
        ca_file: FilePath | None = None,
        crl_file: FilePath | None = None,
        follow_files: bool = True,
    ) -> None:
        """Uses these files for every later handshake. Open pipes and calls go on.

        A peer whose certificate is revoked is disconnected. One whose key or CA is no longer
        trusted gets no new pipes or calls, or with `disconnect_untrusted` is disconnected too.
        """
        own = _own_files(key_file, cert_file, cert_key_file, ca_file)
        self._native.set_credentials((own, crl_file, follow_files))

    def disconnect(self, name: str) -> int:
        """Closes the connections of a peer, and returns how many those are. It may connect again.

        `name` is one in its certificate, or the fingerprint of its cluster key.
        """
        return self._native.disconnect(name)


class Endpoint(BaseEndpoint, Closing):
    """One process's presence on the network. It can connect, listen, or both.

    The network runs on threads of its own, which end once the endpoint and all that was made from
    it are dropped. All pipes to one address share a connection.
    """

    def connect(
        self, address: AddressLike, *, service: str = "", timeout: float | None = None
    ) -> Pipe:
        """Opens a pipe to the listener that has this address and the name `service`.

        The server may start later, within the endpoint's `connect_timeout`.
        """
        future = self._native.connect(target(address), service)
        return Pipe(future.run(timeout, _answer_from(address)))

    def listen(self, address: AddressLike, *, service: str = "") -> "Listener":
        """Listens on a UDP address. Port 0 picks a free port.

        Listeners whose `service` names differ may share an address.
        """
        return Listener(self._native.listen(local(address), service).run(None))

    def ping(self, address: AddressLike, *, timeout: float | None = None) -> Ping:
        """Connects to `address` and times one round trip."""
        return ping(self._native.ping(target(address)).run(timeout, _answer_from(address)))

    def close(self) -> None:
        """Gives queued messages `shutdown_grace` to leave, and ends all that uses the endpoint."""
        self._native.close().run(None)


class Listener(Closing):
    """Accepts the pipes that are opened to one service."""

    def __init__(self, native: _native.Listener) -> None:
        self._native = native

    @property
    def address(self) -> str:
        """The address that it listens on."""
        return self._native.address

    def accept(self, timeout: float | None = None) -> Pipe:
        """Waits for the next pipe."""
        return Pipe(self._native.accept().run(timeout, "a pipe"))

    def close(self) -> None:
        """Stops listening. Pipes that were accepted go on."""
        self._native.close().run(None)


def ping(fields: "tuple[float, _native.PeerFields, dict[str, Any], Health]") -> Ping:
    """The answer to a ping as the native module gives it."""
    seconds, peer, stats, health = fields
    return Ping(seconds, Peer(*peer), Stats(**stats), health)


def _answer_from(address: AddressLike) -> str:
    return f"an answer from {target(address)[0]!r}"


def _own_files(
    key: FilePath | None, cert: FilePath | None, cert_key: FilePath | None, ca: FilePath | None
) -> FilePath | tuple[FilePath, FilePath, FilePath]:
    if key is None and cert and cert_key and ca:
        return cert, cert_key, ca
    if cert or cert_key or ca:
        raise InvalidInput("pass either key_file, or all of cert_file, cert_key_file and ca_file")
    key = key or os.environ.get(KEY_VARIABLE)
    if not key:
        raise NotFound(
            f"there is no cluster key: set {KEY_VARIABLE} to its file, or pass key_file; "
            "`tensorduct keygen FILE` makes one"
        )
    return key
