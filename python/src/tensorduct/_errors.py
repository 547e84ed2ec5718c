"""An exception for each kind of error."""

from typing import Literal

Role = Literal["sender", "receiver", "server", "member"]
PushOutcome = Literal["applied", "not_applied", "unknown"]

# The library's advice names its Rust API, where a Python program needs its own.
_ADVICE = {
    "EdgeListOptions::": "",
    "StartSnapshot::": "",
    "Address::expect_name": "Address(address, name)",
    "Sender::start_at": "the argument epoch",
}


class Error(RuntimeError):
    """The base of every exception here. Catch a subclass for one kind of error."""

    peer: str | None = None
    """The peer that it concerns."""
    rank: int | None = None
    """That peer's rank or id."""
    role: Role | None = None
    """What `rank` numbers, which tells server 0 from the member of rank 0."""
    may_have_run: bool | None = None
    """For a remote call. If it is False, the handler never started, and calling again is safe."""
    shards: dict[int, PushOutcome] | None = None
    """For a push: what each server that had a part of it did, by id."""

    @property
    def kind(self) -> str:
        """The name of its kind, such as "PeerLost"."""
        names = (base.__name__ for base in type(self).__mro__ if base in KINDS.values())
        return next(names, "Refused")


class InvalidInput(Error, ValueError):
    """The caller passed a bad value or a malformed file. Nothing changed."""


class TooLarge(Error):
    """A value is over a limit, ours or the peer's."""


class NotFound(Error, LookupError):
    """The named table, method, service or file does not exist."""


class AlreadyExists(Error):
    """The name is taken."""


class OutOfMemory(Error):
    """The system could not provide the memory."""


class Io(Error):
    """The system refused a local operation."""


class AddressInUse(Error):
    """Another socket holds the port."""


class AddressNotLocal(Error):
    """The address to listen on belongs to no interface of this host."""


class Authentication(Error):
    """One end did not accept the other's credentials. Trying again does not help."""


class Unreachable(Error):
    """No connection could be made before the deadline. Nothing was sent."""


class TimedOut(Error, TimeoutError):
    """A deadline passed."""


class PeerLost(Error):
    """The peer died, restarted or fell silent. What was in flight may or may not have arrived."""


class Closed(Error):
    """One end shut down on purpose, or the object was inherited through a fork."""


class Aborted(Error):
    """One end aborted the pipe, or dropped it without finishing it."""


class Refused(Error):
    """The peer's application declined the connection, message or call."""


class PermissionDenied(Error):
    """The caller's identity does not allow this. Nothing changed."""


class Overloaded(Error):
    """The peer has no room for more work, and did not start this. Try again later."""


class Protocol(Error):
    """The peer broke the protocol, or speaks another version of it."""


class Evicted(Error):
    """This process is out of an elastic group, which may have gone on without it. Join again."""


KINDS: dict[str, type[Error]] = {kind.__name__: kind for kind in Error.__subclasses__()}


def make(
    kind: str,
    text: str,
    peer: str | None,
    rank: int | None,
    role: Role | None,
    may_have_run: bool | None,
    shards: list[tuple[int, PushOutcome]] | None,
) -> Error:
    """The exception for one of the library's errors."""
    for rust, python in _ADVICE.items():
        text = text.replace(rust, python)
    error = KINDS.get(kind, Error)(text)
    error.peer = peer
    error.rank = rank
    error.role = role
    error.may_have_run = may_have_run
    error.shards = None if shards is None else dict(shards)
    return error
