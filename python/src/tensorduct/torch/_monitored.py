"""A barrier in which rank 0 says who has not come.

Programs look for gloo's words in its errors, so these have the same.
"""

import time

import torch

from .. import Error, Group, TimedOut


def monitored_barrier(group: Group, tag: int, timeout: float, wait_all_ranks: bool) -> None:
    """Each rank tells rank 0 that it is here, and is told whether all were."""
    if group.rank == 0:
        return _monitor(group, tag, timeout, wait_all_ranks)
    cause = "some rank did not come in time"
    try:
        group.send([], 0, tag)
        if torch.from_dlpack(group.recv(0, tag).tensors[0]).item():
            return
    except Error as error:
        cause = str(error)
    raise TimedOut(
        f"Rank {group.rank} successfully reached monitoredBarrier, but received errors while "
        f"waiting for send/recv from rank 0: {cause}"
    )


def _monitor(group: Group, tag: int, timeout: float, wait_all_ranks: bool) -> None:
    deadline = time.monotonic() + timeout
    others = range(1, group.size)
    missing = [] if timeout > 0 else [0]
    for rank in others:
        if missing and not (wait_all_ranks and timeout > 0):
            break
        try:
            group.recv(rank, tag, timeout=max(deadline - time.monotonic(), 0))
        except Error:
            missing.append(rank)
    verdicts = [group.start.send(torch.tensor([not missing]), rank, tag) for rank in others]
    if not missing:
        for verdict in verdicts:
            verdict.wait()
        return
    if missing == [0]:
        text = "Rank 0 timed out in monitoredBarrier"
    else:
        ranks = ", ".join(map(str, missing))
        text = f"{'Ranks' if wait_all_ranks else 'Rank'} {ranks} failed to pass monitoredBarrier"
    failure = TimedOut(f"{text} within {timeout:g} s")
    failure.rank = missing[0]
    failure.role = "member"
    raise failure
