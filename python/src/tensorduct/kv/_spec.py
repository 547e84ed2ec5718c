"""What describes a table."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, astuple, dataclass
from typing import Literal

from .. import _native
from .._errors import InvalidInput
from .._message import TensorLike


@dataclass(frozen=True)
class Sgd:
    """Pushes are gradients, for gradient descent."""

    rate: float


@dataclass(frozen=True)
class Adagrad:
    """Pushes are gradients, for Adagrad."""

    rate: float
    epsilon: float = 1e-10


@dataclass(frozen=True)
class Adam:
    """Pushes are gradients, for Adam. It counts steps for each row."""

    rate: float
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8


@dataclass(frozen=True)
class Function:
    """Pushes go to the function that a server in Rust has registered as `name`."""

    name: str


@dataclass(frozen=True)
class Uniform:
    """Values that are drawn evenly, and are the same on any number of servers."""

    low: float
    high: float
    seed: int = 0


@dataclass(frozen=True)
class Normal:
    """Values that are drawn from a normal distribution, the same on any number of servers."""

    mean: float = 0.0
    std: float = 1.0
    seed: int = 0


Rule = Literal["add", "assign"] | Sgd | Adagrad | Adam | Function

_OPTIMIZERS: dict[str, type[Sgd | Adagrad | Adam]] = {"sgd": Sgd, "adagrad": Adagrad, "adam": Adam}


@dataclass(frozen=True)
class TableSpec:
    """A table to create. Give it a `shape`, whose first dimension counts the rows, or `values`."""

    name: str
    shape: Sequence[int] | None = None
    dtype: object = "float32"
    """A name such as "float32", or NumPy's or PyTorch's dtype."""
    _: KW_ONLY
    init: float | Uniform | Normal = 0.0
    """The first values."""
    values: TensorLike | None = None
    """The first values, which also give the shape and the dtype."""
    rule: Rule = "add"
    """What a push does."""
    placement: int | Sequence[int] | None = None
    """The id of the one server to hold it, or each server's count of rows. The default is even."""
    shared: bool = False
    """Whether it is in shared memory, for `Table.attach`."""
    refuse_non_finite: bool = False
    """Whether a push that holds a NaN or an infinity is refused."""


def native_spec(spec: TableSpec) -> _native.TableSpec:
    """It as the native module takes it."""
    if spec.values is not None and spec.shape is None and spec.init == 0:
        native = _native.TableSpec.of_values(spec.name, spec.values)
    elif spec.values is None and spec.shape is not None:
        init = _init_fields(spec.init)
        native = _native.TableSpec.of_shape(spec.name, spec.dtype, list(spec.shape), init)
    else:
        raise InvalidInput(f"the table {spec.name!r} needs either a shape, or values and no init")
    rule = _rule_fields(spec.rule)
    return native.with_options(rule, spec.placement, spec.shared, spec.refuse_non_finite)


def rule_of(fields: "_native.RuleFields") -> Rule:
    """A rule as the native module gives it."""
    kind, numbers, function = fields
    if kind in _OPTIMIZERS:
        return _OPTIMIZERS[kind](*numbers)
    if kind == "function":
        return Function(function)
    return "add" if kind == "add" else "assign"


def _rule_fields(rule: Rule) -> "_native.RuleFields":
    match rule:
        case Sgd() | Adagrad() | Adam():
            return type(rule).__name__.lower(), list(astuple(rule)), ""
        case Function(name):
            return "function", [], name
    return str(rule), [], ""


def _init_fields(init: float | Uniform | Normal) -> tuple[str, list[float], int]:
    match init:
        case Uniform(low, high, seed):
            return "uniform", [low, high], seed
        case Normal(mean, std, seed):
            return "normal", [mean, std], seed
        case int() | float():
            return ("zeros", [], 0) if init == 0 else ("constant", [init], 0)
    raise InvalidInput("init must be a number, Uniform or Normal; a tensor goes in values")
