"""Messages, and what describes them."""

import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from . import _native
from ._errors import InvalidInput
from ._native import Tensor

Encoding = Literal["f16", "bf16", "int8"]


class TensorLike(typing.Protocol):
    """Any tensor with DLPack, such as PyTorch's, NumPy's, JAX's or our own."""

    def __dlpack__(self) -> Any: ...

    def __dlpack_device__(self) -> Any: ...


Named = Mapping[str, TensorLike]


class Message(Mapping[str, Tensor]):
    """A message that has arrived: tensors by name, in the order in which they were sent."""

    __slots__ = ("_by_name", "metadata")

    def __init__(self, tensors: Iterable[tuple[str, Tensor]], metadata: bytes) -> None:
        self._by_name = dict(tensors)
        self.metadata = metadata
        """The bytes that were sent with it."""

    def __getitem__(self, name: str) -> Tensor:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __bool__(self) -> bool:
        # One with no tensors must not look like the `None` that ends a pipe.
        return True

    def __repr__(self) -> str:
        return f"Message({self._by_name}, metadata={self.metadata!r})"


class TensorSpec(NamedTuple):
    """A tensor's dtype and shape."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Descriptor:
    """All of a message but its tensors' values."""

    tensors: dict[str, TensorSpec]
    metadata: bytes


class Sent:
    """Tells when the tensors of a message that is queued may be written again."""

    __slots__ = ("_released",)

    def __init__(self, released: "_native.Future[Any]") -> None:
        self._released = released

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the tensors are no longer read. That is no proof of delivery."""
        self._released.result(timeout)

    def done(self) -> bool:
        """Whether the tensors are no longer read."""
        return self._released.wait(0)


def pairs(tensors: Named) -> list[tuple[str, TensorLike]]:
    """Each tensor after its name."""
    if isinstance(tensors, Mapping) and all(isinstance(name, str) for name in tensors):
        return list(tensors.items())
    raise InvalidInput('pass tensors in a dict whose keys are strings, as in {"grad": tensor}')


def outgoing(
    tensors: Named | None, metadata: bytes | str | None, encoding: Encoding | None
) -> "_native.Outgoing":
    """A message as the native module takes it."""
    if metadata is None:
        metadata = tensors.metadata if isinstance(tensors, Message) else b""
    elif isinstance(metadata, str):
        metadata = metadata.encode()
    elif not isinstance(metadata, bytes | bytearray):
        raise InvalidInput(f"metadata must be bytes or str, not {type(metadata).__name__}")
    return [] if tensors is None else pairs(tensors), metadata, encoding


def incoming(fields: "_native.Incoming | None") -> Message | None:
    """A message as the native module gives it."""
    return None if fields is None else Message(*fields)


def descriptor(fields: "_native.Described | None") -> Descriptor | None:
    """A descriptor as the native module gives it."""
    if fields is None:
        return None
    tensors, metadata = fields
    specs = {name: TensorSpec(dtype, tuple(shape)) for name, dtype, shape in tensors}
    return Descriptor(specs, metadata)
