"""What RPC with blocking calls and with asyncio share."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _native
from ._cluster import AddressLike, Peer, local, target
from ._endpoint import BaseEndpoint
from ._errors import KINDS, Aborted, Error, InvalidInput, NotFound, Refused
from ._threads import logger

Handler = Callable[..., Any]

DEFAULT_TIMEOUT = 30.0


class ApplicationError(Refused):
    """A handler's own error, with any `value` that a body may hold.

    A Python handler raises it to return that value, as a Rust one returns `Err(value)`.
    """

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.value = value


class Context:
    """What a handler knows of its call."""

    def __init__(self, call: _native.Call) -> None:
        self._call = call
        self._has_returned = False

    @property
    def peer(self) -> Peer:
        """The caller, with its authenticated identity."""
        return Peer(*self._call.peer)

    @property
    def time_left(self) -> float | None:
        """The seconds until the deadline. Only a stream can have none."""
        return self._call.time_left

    @property
    def is_cancelled(self) -> bool:
        """Whether the deadline has passed, or the caller has given up or died."""
        return self._call.is_over


_context: contextvars.ContextVar[Context] = contextvars.ContextVar("tensorduct.rpc")


def context() -> Context:
    """The call that this thread or task is handling."""
    current = _context.get(None)
    if current is None:
        raise NotFound("there is no context outside of a handler")
    return current


class BaseClient:
    """What the two clients share."""

    def __init__(
        self,
        endpoint: BaseEndpoint,
        address: AddressLike,
        *,
        service: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        """A client of the server at `address`, whose calls each have `timeout` seconds.

        It connects at its first call, and again whenever it must.
        """
        self._native = _native.RpcClient(endpoint._native, target(address), service)
        self._address = target(address)[0]
        self._timeout = timeout

    def _method(self, name: str, timeout: float | None, inherits: bool = True) -> _native.RpcClient:
        """If it `inherits`, a call that a handler makes ends no later than the handler's own."""
        current = _context.get(None) if inherits else None
        within = None if current is None or current._has_returned else current._call
        return self._native.method(name, self._timeout if timeout is None else timeout, within)


def unwrap(result: tuple[bool, Any], peer: str) -> Any:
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


def is_streaming(handler: Handler) -> bool:
    """Whether it serves a stream."""
    return inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler)


def start_server(
    endpoint: BaseEndpoint,
    address: AddressLike,
    methods: Mapping[str, Handler],
    service: str | None,
    workers: int,
    limits: dict[str, int | None],
) -> "_native.Future[_native.RpcServer]":
    """Starts to serve. Python then has at most `workers` calls at once."""
    for name, handler in methods.items():
        if not callable(handler):
            raise InvalidInput(f"the handler of {name!r} is not a function")
    names = [(name, is_streaming(handler)) for name, handler in methods.items()]
    return _native.RpcServer.serve(
        endpoint._native, local(address), service, names, workers, limits
    )


@contextlib.contextmanager
def handling(call: _native.Call, name: str) -> Iterator[None]:
    """Gives the block the call's context, and answers with the exception that it raises, if any."""
    current = Context(call)
    token = _context.set(current)
    try:
        yield
    except Exception as error:  # noqa: BLE001  (the caller gets it)
        if not isinstance(error, Error):
            logger.exception("the handler of %r raised an exception", name)
        _answer_with(call, error)
    except BaseException:
        _answer_with(call, Aborted("the handler was stopped"))
        raise
    finally:
        current._has_returned = True
        _context.reset(token)


def _answer_with(call: _native.Call, error: Exception) -> None:
    if isinstance(error, ApplicationError):
        try:
            return call.answer(False, error.value)
        except (Error, UnicodeError) as unfit:
            error = unfit
    # The form in which Rust's `tensorduct::Error` travels.
    if isinstance(error, Error):
        kind, text, rank = error.kind, str(error), error.rank
    else:
        kind, text, rank = "Refused", f"{type(error).__name__}: {error}", None
    call.answer(False, [kind, text.encode(errors="backslashreplace").decode(), rank])
