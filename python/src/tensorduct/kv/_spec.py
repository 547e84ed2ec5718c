"""What describes a table."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, astuple, dataclass
from numbers import Integral
from typing import Literal, get_args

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
class RowAdagrad:
    """Pushes are gradients, for Adagrad that keeps one sum for each row and not for each element."""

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


Optimizer = Sgd | Adagrad | RowAdagrad | Adam
Rule = Literal["add", "assign"] | Optimizer | Function

_OPTIMIZERS = {kind.__name__.lower(): kind for kind in get_args(Optimizer)}


@dataclass(frozen=True)
class OptimizerSettings:
    """What a table's pushes do at present."""

    rule: Rule
    weight_decay: float
    decoupled_weight_decay: bool


@dataclass(frozen=True)
class TableSpec:
    """A table to create. Give it one of `shape`, `values` and `row_shape`.

    The first dimension of `shape` counts the rows. With `row_shape` the table is keyed, and may have
    `expiry_seconds` or `expiry_steps`, and `max_rows_per_server`. `init` gives the first values, and
    `rule` says what a push does. docs/kv.md describes every field.
    """

    name: str
    shape: Sequence[int] | None = None
    dtype: object = "float32"
    """A name such as "float32", or NumPy's or PyTorch's dtype."""
    _: KW_ONLY
    init: float | Uniform | Normal = 0.0
    """The first values."""
    values: TensorLike | None = None
    """The first values, which also give the shape and the dtype."""
    row_shape: Sequence[int] | None = None
    """Makes it a keyed table, which takes any 64-bit id and makes each row when it is first used."""
    rule: Rule = "add"
    """What a push does."""
    weight_decay: float = 0.0
    """An optimizer's, as in PyTorch. It acts on the rows that are pushed to."""
    decoupled_weight_decay: bool = False
    """Whether the weight decay is as AdamW's, and so is not added to the gradient."""
    expiry_seconds: float | None = None
    """A keyed table drops a row that has not been pushed to or read for this long."""
    expiry_steps: int | None = None
    """The same, for this many pushes to the table from all clients together."""
    max_rows_per_server: int | None = None
    """Where a keyed table is full. By default that is at the server's memory limit."""
    placement: int | Sequence[int] | None = None
    """The id of the one server to hold it, or each server's count of rows. The default is even."""
    shared: bool = False
    """Whether it is in shared memory, for `Table.attach`."""
    refuse_non_finite: bool = False
    """Whether a push that holds a NaN or an infinity is refused."""


def native_spec(spec: TableSpec) -> _native.TableSpec:
    """It as the native module takes it."""
    given = [spec.shape, spec.values, spec.row_shape]
    if sum(part is not None for part in given) != 1 or (spec.values is not None and spec.init != 0):
        raise InvalidInput(
            f"the table {spec.name!r} needs just one of a shape, a row_shape, or values and no init"
        )
    if spec.expiry_seconds is not None and spec.expiry_steps is not None:
        raise InvalidInput(f"the table {spec.name!r} can expire by seconds or by steps, not both")
    for name in ["expiry_steps", "max_rows_per_server"]:
        count = getattr(spec, name)
        if count is not None and not (isinstance(count, Integral) and 0 <= int(count) < 2**64):
            raise InvalidInput(f"{name} must be a whole number above 0, not {count!r}")
    if spec.values is not None:
        native = _native.TableSpec.of_values(spec.name, spec.values)
    else:
        keyed = spec.row_shape is not None
        shape = spec.row_shape if keyed else spec.shape
        if not isinstance(shape, Sequence):
            raise InvalidInput(
                f"the shape of the table {spec.name!r} must be a tuple, not {shape!r}"
            )
        init = _init_fields(spec.init)
        native = _native.TableSpec.of_shape(spec.name, spec.dtype, list(shape), init, keyed)
    decay = (spec.weight_decay, spec.decoupled_weight_decay)
    native = native.with_options(
        rule_fields(spec.rule), decay, spec.placement, spec.shared, spec.refuse_non_finite
    )
    return native.with_limits(spec.max_rows_per_server, spec.expiry_seconds, spec.expiry_steps)


def rule_of(fields: "_native.RuleFields") -> Rule:
    """A rule as the native module gives it."""
    kind, numbers, function = fields
    if kind in _OPTIMIZERS:
        optimizer: Optimizer = _OPTIMIZERS[kind](*numbers)
        return optimizer
    if kind == "function":
        return Function(function)
    return "add" if kind == "add" else "assign"


def rule_fields(rule: Rule) -> "_native.RuleFields":
    """A rule as the native module takes it."""
    match rule:
        case Sgd() | Adagrad() | RowAdagrad() | Adam():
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
