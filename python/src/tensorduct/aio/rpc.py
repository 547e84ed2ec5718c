"""Remote calls for asyncio. `tensorduct.rpc` says what a request may hold."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar

from .. import _exit, _native, _rpc_common
from .._closing import AsyncClosing
from .._cluster import AddressLike
from .._endpoint import BaseEndpoint
from .._errors import InvalidInput
from .._message import TensorLike
from .._replicas import Replicas, ReplicaStatus
from .._rpc_client import BaseClient, BaseStream, ClientCall, buffers, unwrap
from .._rpc_common import ApplicationError, Context, Handler, ServerLayer, context
from .._stats import Health
from ._bridge import run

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

_DEFAULT_MAX_CALLS = 4096


class Client(BaseClient):
    """As `tensorduct.rpc.Client`. Cancelling a call cancels its handler."""

    async def call(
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
        """Calls `method` and returns its reply. Leave the request's tensors alone until then."""
        with self._calling(method, timeout, headers, reply_headers) as native:
            return unwrap(await run(native.call(request, idempotent, buffers(into))), self._address)

    async def notify(
        self,
        method: str,
        request: Any = None,
        *,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Makes a one-way call, and returns once the handler has started."""
        with self._calling(method, timeout, headers, inherits=False) as native:
            await run(native.notify(request))

    async def stream(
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
            stream = await run(native.stream(request, timeout is not None))
            return Stream(stream, native, layers.pop_all(), self._address)


class Stream(BaseStream, AsyncClosing):
    """The caller's end of a streaming call. `async for` gives each output until the handler ends."""

    async def send(self, value: Any) -> None:
        """Queues an input. Leave its tensors alone until the handler is known to have them."""
        await run(self._native.send(value))

    async def finish(self) -> None:
        """Tells the handler that no more inputs follow."""
        await run(self._native.finish())

    async def close(self) -> None:
        """Cancels the call, unless it has ended."""
        with self._layers:
            await run(self._native.close())

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        with self._receiving():
            result = await run(self._native.recv())
            if result is not None:
                return unwrap(result, self._address)
        self._layers.close()
        raise StopAsyncIteration


class Server(AsyncClosing):
    """Runs each call as a task until it, or its endpoint, is closed."""

    # The event loop keeps only weak references to its tasks.
    _running: ClassVar[set[asyncio.Task[None]]] = set()

    def __init__(
        self,
        native: _native.RpcServer,
        methods: Mapping[str, Handler],
        layers: Sequence[ServerLayer],
    ) -> None:
        self._native = native
        self._methods = list(methods.items())
        self._layers = list(layers)
        _exit.note_server(native)
        serving = asyncio.create_task(self._serve())
        self._running.add(serving)
        serving.add_done_callback(self._running.discard)

    @property
    def address(self) -> str:
        """The address that clients call."""
        return self._native.address

    async def set_health(self, health: Health) -> None:
        """Tells clients of replicas, and pings. The server goes on taking any call that comes."""
        await run(self._native.set_health(health))

    async def wait(self) -> None:
        """Waits until the server has stopped."""
        await run(self._native.stopped())

    async def close(self, grace: float | None = None) -> None:
        """Turns new calls away, and gives the rest `grace`, or the endpoint's `shutdown_grace`.

        Clients of replicas move to the others first.
        """
        await run(self._native.close(grace))

    async def _abandon(self) -> None:
        with contextlib.suppress(TimeoutError):
            await self.close(0)

    async def _serve(self) -> None:
        try:
            async with asyncio.TaskGroup() as calls:
                while (call := await run(self._native.next_call())) is not None:
                    calls.create_task(self._handle_until_over(call))
                    del call
        except BaseException:
            # The loop is ending, so no call could be answered any more.
            self._native.close(0).wait(0)
            raise

    async def _handle_until_over(self, call: _native.Call) -> None:
        handling = asyncio.create_task(self._handle(call))
        try:
            await run(call.over())
        finally:
            handling.cancel()
            await asyncio.wait([handling])

    async def _handle(self, call: _native.Call) -> None:
        name, handler = self._methods[call.method]
        with _rpc_common.handling(call, name):
            reply = None
            with _rpc_common.inside(self._layers):
                if inspect.isasyncgenfunction(handler):
                    await _send_outputs(call, handler)
                else:
                    result = handler(call.take_request())
                    reply = await result if inspect.isawaitable(result) else result
            call.answer(True, reply)


async def serve(
    endpoint: BaseEndpoint,
    address: AddressLike,
    methods: Mapping[str, Handler],
    *,
    service: str | None = None,
    max_calls: int = _DEFAULT_MAX_CALLS,
    max_bytes: int | None = None,
    health: Health = "ready",
    layers: Sequence[ServerLayer] = (),
) -> Server:
    """Serves `methods` by name on the running event loop.

    A handler takes the request and returns the reply. An async generator serves a stream: it takes
    the request and an async iterator of inputs, and yields outputs. A handler is cancelled at its
    deadline, or when its caller gives up or dies. One that is not async holds up the loop.
    The other arguments are those of `tensorduct.rpc.serve`.
    """
    for name, handler in methods.items():
        if inspect.isgeneratorfunction(handler):
            raise InvalidInput(f"the handler of {name!r} serves a stream, so it must be async")
    layers = _rpc_common.checked_layers(layers)
    settings = {"max_calls": max_calls, "max_bytes": max_bytes, "health": health}
    future = _rpc_common.start_server(endpoint, address, methods, service, max_calls, settings)
    return Server(await run(future), methods, layers)


async def _send_outputs(call: _native.Call, handler: Handler) -> None:
    async with contextlib.aclosing(handler(call.take_request(), _inputs(call))) as outputs:
        async for output in outputs:
            await run(call.send(output))


async def _inputs(call: _native.Call) -> AsyncIterator[Any]:
    while (item := await run(call.recv())) is not None:
        yield item[0]
