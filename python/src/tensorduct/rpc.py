"""Remote calls, with calls that block. `tensorduct.aio.rpc` has the same for asyncio.

A request or a reply is None, a bool, an int, a float, a str, bytes or a tensor, or a list, tuple,
dict or dataclass of those. It travels as MessagePack, with the tensors beside it. A tuple arrives
as a list, and a dataclass as a dict.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from . import _exit, _native, _rpc_common, _threads
from ._closing import Closing
from ._cluster import AddressLike
from ._endpoint import BaseEndpoint
from ._errors import InvalidInput
from ._message import TensorLike
from ._replicas import Replicas, ReplicaStatus
from ._rpc_client import BaseClient, BaseStream, ClientCall, buffers, unwrap
from ._rpc_common import ApplicationError, Context, Handler, ServerLayer, context
from ._stats import Health

__all__ = [
    "ApplicationError",
    "Client",
    "ClientCall",
    "Context",
    "ReplicaStatus",
    "Replicas",
    "Server",
    "Stream",
    "context",
    "serve",
]


class Client(BaseClient):
    """Calls the methods of a server or its replicas, in Python or Rust, from any number of threads."""

    def call(
        self,
        method: str,
        request: Any = None,
        *,
        timeout: float | None = None,
        idempotent: bool = False,
        headers: Mapping[str, str] | None = None,
        reply_headers: MutableMapping[str, str] | None = None,
        into: Sequence[TensorLike] | None = None,
    ) -> Any:
        """Calls `method` and returns its reply. Leave the request's tensors alone until then.

        An `idempotent` call, for which twice is as good as once, is sent again if the connection
        breaks. An error's `may_have_run` says whether the handler may have started. The headers of
        the reply or the error are put into `reply_headers`. With `into`, the reply's tensors are
        written, in their order, to those contiguous ones, which may be on a GPU.
        """
        with self._calling(method, timeout, headers, reply_headers) as native:
            return unwrap(native.call(request, idempotent, buffers(into)).run(None), self._address)

    def notify(
        self,
        method: str,
        request: Any = None,
        *,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Makes a one-way call, and returns once the handler has started."""
        with self._calling(method, timeout, headers, inherits=False) as native:
            native.notify(request).run(None)

    def stream(
        self,
        method: str,
        request: Any = None,
        *,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> "Stream":
        """Starts a streaming call. It has no deadline, unless `timeout` sets one for all of it."""
        with contextlib.ExitStack() as layers:
            native = layers.enter_context(self._calling(method, timeout, headers))
            stream = native.stream(request, timeout is not None).run(None)
            return Stream(stream, native, layers.pop_all(), self._address)


class Stream(BaseStream, Closing):
    """The caller's end of a streaming call. Iterating gives each output until the handler ends."""

    def send(self, value: Any, *, timeout: float | None = None) -> None:
        """Queues an input. Leave its tensors alone until the handler is known to have them."""
        self._native.send(value).run(timeout)

    def finish(self) -> None:
        """Tells the handler that no more inputs follow."""
        self._native.finish().run(None)

    def close(self) -> None:
        """Cancels the call, unless it has ended."""
        with self._layers:
            self._native.close().run(None)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        with self._receiving():
            result = self._native.recv().run(None)
            if result is not None:
                return unwrap(result, self._address)
        self._layers.close()
        raise StopIteration


class Server(Closing):
    """Runs handlers on threads of its own until it, or its endpoint, is closed."""

    def __init__(
        self,
        native: _native.RpcServer,
        methods: Mapping[str, Handler],
        workers: int,
        layers: Sequence[ServerLayer],
    ) -> None:
        self._native = native
        self._methods = [
            (name, handler, _rpc_common.is_streaming(handler)) for name, handler in methods.items()
        ]
        self._lock = threading.Lock()
        self._idle = 1
        self._unstarted = workers - 1
        self._layers = list(layers)
        _exit.note_server(native)
        _threads.start("handler", self._work)

    @property
    def address(self) -> str:
        """The address that clients call."""
        return self._native.address

    def set_health(self, health: Health) -> None:
        """Tells clients of replicas, and pings. The server goes on taking any call that comes."""
        self._native.set_health(health).run(None)

    def wait(self) -> None:
        """Waits until the server has stopped."""
        self._native.stopped().run(None)

    def close(self, grace: float | None = None) -> None:
        """Turns new calls away, and gives the rest `grace`, or the endpoint's `shutdown_grace`.

        Clients of replicas move to the others first.
        """
        self._native.close(grace).run(None)

    def _abandon(self) -> None:
        # `sys.exit` is how a handler of SIGTERM stops a service, whose calls must then finish.
        with contextlib.suppress(TimeoutError):
            self.close(None if isinstance(sys.exception(), SystemExit) else 0)

    def _work(self) -> None:
        _exit.spare_handler_thread()
        while (call := self._native.next_call().run(None)) is not None:
            with self._lock:
                needs_another = self._idle == 1 and self._unstarted > 0
                if needs_another:
                    self._unstarted -= 1
                else:
                    self._idle -= 1
            if needs_another:
                _threads.start("handler", self._work)
            # A handler that calls `sys.exit` must not take its thread with it.
            with contextlib.suppress(BaseException):
                self._handle(call)
            del call
            with self._lock:
                self._idle += 1

    def _handle(self, call: _native.Call) -> None:
        name, handler, streams = self._methods[call.method]
        with _rpc_common.handling(call, name):
            reply = None
            with _rpc_common.inside(self._layers):
                if streams:
                    _send_outputs(call, handler)
                else:
                    reply = handler(call.take_request())
            call.answer(True, reply)


def serve(
    endpoint: BaseEndpoint,
    address: AddressLike,
    methods: Mapping[str, Handler],
    *,
    service: str | None = None,
    workers: int = 16,
    max_calls: int | None = None,
    max_bytes: int | None = None,
    health: Health = "ready",
    layers: Sequence[ServerLayer] = (),
) -> Server:
    """Serves `methods` by name, on up to `workers` threads. Further calls wait their turn.

    A handler takes the request and returns the reply, whose tensors it must then leave alone. A
    generator serves a stream: it takes the request and an iterator of inputs, and yields outputs.
    A handler is never interrupted, so a long one should look at `context().is_cancelled`.

    Calls fail with `Overloaded` while `max_calls` are in progress, or their requests hold
    `max_bytes`. Servers whose `service` names differ may share an address. Each of `layers`, from
    the outermost, takes the `Context` and returns a context manager that is around the handler.
    """
    for name, handler in methods.items():
        if inspect.iscoroutinefunction(handler) or inspect.isasyncgenfunction(handler):
            raise InvalidInput(f"the handler of {name!r} is async; use tensorduct.aio.rpc.serve")
    layers = _rpc_common.checked_layers(layers)
    settings = {"max_calls": max_calls, "max_bytes": max_bytes, "health": health}
    future = _rpc_common.start_server(endpoint, address, methods, service, workers, settings)
    return Server(future.run(None), methods, workers, layers)


def _send_outputs(call: _native.Call, handler: Handler) -> None:
    with contextlib.closing(handler(call.take_request(), _inputs(call))) as outputs:
        for output in outputs:
            call.send(output).run(None)


def _inputs(call: _native.Call) -> Iterator[Any]:
    while (item := call.recv().run(None)) is not None:
        yield item[0]
