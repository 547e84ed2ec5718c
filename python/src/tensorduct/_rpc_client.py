"""What the client with blocking calls and the one for asyncio share."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._cluster import AddressLike, target
from ._endpoint import BaseEndpoint
from ._errors import KINDS, Error, InvalidInput
from ._message import TensorLike
from ._replicas import Replicas
from ._rpc_common import ApplicationError, checked_layers, current_call, header_pairs

DEFAULT_TIMEOUT = 30.0


@dataclass
class ClientCall:
    """A call as a client's layers see it."""

    method: str
    headers: dict[str, str] = field(repr=False)
    """What the server is to get. A layer may change them before it yields."""
    reply_headers: dict[str, str] = field(default_factory=dict, repr=False)
    """What the server has sent, once the call has ended."""


ClientLayer = Callable[[ClientCall], contextlib.AbstractContextManager[Any]]


class BaseClient:
    """What the two clients share."""

    def __init__(
        self,
        endpoint: BaseEndpoint,
        address: AddressLike | Replicas,
        *,
        service: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        headers: Mapping[str, str] | None = None,
        layers: Sequence[ClientLayer] = (),
    ) -> None:
        """A client of the server at `address`, or of `Replicas`. Each call has `timeout` seconds.

        It connects at its first call, and again whenever it must. Every call has `headers`. Each of
        `layers`, from the outermost, takes a `ClientCall` and returns a context manager that is
        around the whole of that call.
        """
        self._address: str | None = None
        if isinstance(address, list):
            raise InvalidInput("for several servers, pass Replicas(endpoint, addresses)")
        if not isinstance(address, Replicas):
            self._native = _native.RpcClient(endpoint._native, target(address), service)
            self._address = target(address)[0]
        elif service is not None or address._endpoint is not endpoint._native:
            raise InvalidInput("use the endpoint of the Replicas, and pass `service` to those")
        else:
            self._native = address._native.client()
        self._timeout = timeout
        self._headers = dict(header_pairs(headers or {}))
        self._layers = checked_layers(layers)

    @contextlib.contextmanager
    def _calling(
        self,
        name: str,
        timeout: float | None,
        headers: Mapping[str, str] | None,
        reply_headers: MutableMapping[str, str] | None = None,
        inherits: bool = True,
    ) -> Iterator[_native.RpcClient]:
        """Runs the block inside the layers, with a native client for this one call.

        If it `inherits`, a call that a handler makes ends no later than the handler's own.
        """
        timeout = self._timeout if timeout is None else timeout
        within = current_call() if inherits else None
        if not (self._layers or self._headers or headers or reply_headers is not None):
            yield self._native.method(name, timeout, within, [])
            return
        call = ClientCall(name, self._headers | dict(header_pairs(headers or {})))
        with contextlib.ExitStack() as stack:
            if reply_headers is not None:
                stack.callback(lambda: reply_headers.update(call.reply_headers))
            for layer in self._layers:
                stack.enter_context(layer(call))
            method = self._native.method(name, timeout, within, header_pairs(call.headers))
            stack.callback(lambda: call.reply_headers.update(method.reply_headers))
            yield method


class BaseStream:
    """What the two kinds of stream share."""

    def __init__(
        self,
        native: _native.Stream,
        method: _native.RpcClient,
        layers: contextlib.ExitStack,
        address: str | None,
    ) -> None:
        self._native = native
        self._method = method
        self._layers = layers
        self._address = address

    @property
    def reply_headers(self) -> dict[str, str]:
        """The server's headers, as of the last output that was received, or of the end."""
        return dict(self._method.reply_headers)

    @contextlib.contextmanager
    def _receiving(self) -> Iterator[None]:
        """An error of the call ends the stream, and goes out through its layers."""
        try:
            yield
        except Error:
            with self._layers:
                raise


def buffers(into: Sequence[TensorLike] | None) -> list[TensorLike] | None:
    """The buffers for a reply, as the native module takes them."""
    if into is None:
        return None
    if not isinstance(into, list | tuple):
        raise InvalidInput("`into` is a list, with a tensor for each of the reply's")
    return list(into)


def unwrap(result: tuple[bool, Any], peer: str | None) -> Any:
    """Returns a handler's reply, or raises its error."""
    error: Error
    match result:
        case (True, reply):
            return reply
        case (False, [str(kind), str(text), int() | None as rank]) if kind in KINDS:
            error = KINDS[kind](text)
            error.rank = rank
        case (_, value):
            error = ApplicationError(value)
    error.peer = peer
    error.may_have_run = True
    try:
        raise error
    finally:
        # The traceback holds this frame.
        del error
