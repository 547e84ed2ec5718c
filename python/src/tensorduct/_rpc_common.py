"""What the server with blocking handlers and the one for asyncio share."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from . import _native
from ._cluster import AddressLike, Peer, local
from ._endpoint import BaseEndpoint
from ._errors import Aborted, Error, InvalidInput, NotFound, Refused
from ._threads import logger

Handler = Callable[..., Any]

ServerLayer = Callable[["Context"], contextlib.AbstractContextManager[Any]]


class ApplicationError(Refused):
    """A handler's own error, with any `value` that a body may hold.

    A Python handler raises it to return that value, as a Rust one returns `Err(value)`.
    """

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.value = value


class Context:
    """What a handler knows of its call."""

    def __init__(self, call: _native.Call, method: str) -> None:
        self._call = call
        self._method = method
        self._has_returned = False

    @property
    def method(self) -> str:
        """The method's name."""
        return self._method

    @functools.cached_property
    def headers(self) -> dict[str, str]:
        """The caller's headers, by their names in lower case. A layer may change them."""
        return dict(self._call.headers)

    def set_reply_header(self, name: str, value: str) -> None:
        """Sets a header of the reply or the error. In a stream, it goes with the next output."""
        self._call.set_reply_header(*header_pairs({name: value})[0])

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


def current_call() -> _native.Call | None:
    """The call that this thread or task is handling, unless its handler has returned."""
    current = _context.get(None)
    return None if current is None or current._has_returned else current._call


def header_pairs(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """Headers as the native module takes them, with their names in lower case."""
    if not isinstance(headers, Mapping):
        raise InvalidInput(f"headers are a dict, not a {type(headers).__name__}")
    for name, value in headers.items():
        if not isinstance(name, str) or not isinstance(value, str):
            kinds = f"{type(name).__name__} and {type(value).__name__}"
            raise InvalidInput(f"a header's name and value are both str, not {kinds}")
    return [(name.lower(), value) for name, value in headers.items()]


def checked_layers(layers: Sequence[Callable[..., Any]]) -> list[Callable[..., Any]]:
    """`layers` as a list, unless one of them cannot be a layer."""
    if not isinstance(layers, Sequence):
        raise InvalidInput(f"layers are a list, not a {type(layers).__name__}")
    for layer in layers:
        if not callable(layer) or is_streaming(layer):
            raise InvalidInput(
                f"the layer {layer!r} returns no context manager; "
                "decorate a generator with @contextlib.contextmanager"
            )
    return list(layers)


def inside(layers: Sequence[ServerLayer]) -> contextlib.AbstractContextManager[Any]:
    """Enters `layers` for the call that is being handled."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer(context()))
        return stack.pop_all()


def is_streaming(handler: Handler) -> bool:
    """Whether it serves a stream."""
    return inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler)


def start_server(
    endpoint: BaseEndpoint,
    address: AddressLike,
    methods: Mapping[str, Handler],
    service: str | None,
    workers: int,
    settings: dict[str, Any],
) -> "_native.Future[_native.RpcServer]":
    """Starts to serve. Python then has at most `workers` calls at once."""
    for name, handler in methods.items():
        if not callable(handler):
            raise InvalidInput(f"the handler of {name!r} is not a function")
    names = [(name, is_streaming(handler)) for name, handler in methods.items()]
    return _native.RpcServer.serve(
        endpoint._native, local(address), service, names, workers, settings
    )


@contextlib.contextmanager
def handling(call: _native.Call, name: str) -> Iterator[None]:
    """Gives the block the call's context, and answers with the exception that it raises, if any."""
    current = Context(call, name)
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
