"""Serving the process's metrics."""

from . import _native
from ._cluster import AddressLike, local


def serve_metrics(address: AddressLike) -> str:
    """Serves metrics for Prometheus at http://ADDRESS/metrics, and returns the address.

    They cover every endpoint of this process from now on. It can be called once, and serves for as
    long as the process runs. It is plain HTTP, and anyone who can reach the port may read it.
    """
    return _native.serve_metrics(local(address))
