"""Registers the "tensorduct" backend with torch.distributed.

PyTorch 2.16 lets Python subclass `Backend`, which a process group then wraps. Older versions let
it subclass only `ProcessGroup` itself.
"""

import weakref
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .. import InvalidInput
from ._collectives import Collectives

NAME = "tensorduct"

_by_group_name: "weakref.WeakValueDictionary[str, Collectives]" = weakref.WeakValueDictionary()


class _Backend(Collectives, c10d.Backend):
    def __init__(self, rank: int, size: int) -> None:
        c10d.Backend.__init__(self, rank, size)


class _ProcessGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, rank: int, size: int, name: str) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        self._name = name
        self._description = ""

    # PyTorch keeps these in a process group's backends, and this one has none.
    @property
    def group_name(self) -> str:  # type: ignore[override]
        return self._name

    @property
    def group_desc(self) -> str:
        return self._description

    def getGroupName(self) -> str:
        return self._name

    def _set_group_desc(self, description: str) -> None:
        self._description = description


def register() -> None:
    """Makes `init_process_group("tensorduct")` work."""
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def collectives_of(process_group: dist.ProcessGroup) -> Collectives:
    """Our part of `process_group`."""
    found = _by_group_name.get(process_group.group_name)
    if found is None:
        backend = dist.get_backend(process_group)
        raise InvalidInput(f"the process group's backend is {backend}, and not {NAME}")
    return found


def _create(options: Any, _: object) -> Any:
    rank = options.group_rank
    size = options.group_size
    backend: Collectives
    try:
        backend = _Backend(rank, size)
    except TypeError:
        backend = _ProcessGroup(rank, size, options.group_id)
    backend._connect(options.store, rank, size, options.timeout)
    _by_group_name[options.group_id] = backend
    return backend
