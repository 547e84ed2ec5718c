"""Tells forked processes apart, in a way that is the same from run to run."""

import os

# For each process from the first down to this one, how often it had forked, or has so far.
_counts = [0]


def lineage() -> tuple[int, ...]:
    """Which child of which child this process is. It is empty if the process was not forked."""
    return tuple(_counts[:-1])


def _count() -> None:
    _counts[-1] += 1


os.register_at_fork(before=_count, after_in_child=lambda: _counts.append(0))
