"""The sharded KV store: tables of rows on servers, which trainers push to and pull from."""

from ._client import Ack, Client, SnapshotVersion, Table
from ._server import Server
from ._spec import (
    Adagrad,
    Adam,
    Function,
    Normal,
    OptimizerSettings,
    RowAdagrad,
    Sgd,
    TableSpec,
    Uniform,
)

__all__ = [
    "Ack",
    "Adagrad",
    "Adam",
    "Client",
    "Function",
    "Normal",
    "OptimizerSettings",
    "RowAdagrad",
    "Server",
    "Sgd",
    "SnapshotVersion",
    "Table",
    "TableSpec",
    "Uniform",
]
