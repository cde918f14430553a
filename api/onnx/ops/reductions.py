"""Reductions, scans and sorting."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, size_of
from oarlock.graph.dtypes import BOOL, FLOAT64, FLOATS, INT64, accumulator_dtype
from oarlock.graph.ops.activations import widened
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.importing.values import integers, known_number
from oarlock.onnx.ops.arithmetic import divide
from oarlock.onnx.table import Ints, imports
from oarlock.tensor.statistics import vector_norm

# Takes the input, the axes and whether to keep them. With no axes, each element is reduced on its own.
Reduction: TypeAlias = Callable[[Variable, Ints, bool], Variable]
_PAIRWISE: dict[str, Callable[[Variable, Variable], Variable]] = {
    "sum": tensor.add,
    "prod": tensor.multiply,
    "max": tensor.maximum,
    "min": tensor.minimum,
}


def _reduces(name: str) -> Callable[[Reduction], Reduction]:
    """Registers an importer for every opset: the axes were an attribute, and later an input."""

    def register(reduction: Reduction) -> Reduction:
        @imports(name)
        def importer(
            x: Variable,
            given: Variable | None = None,
            *,
            axes: Ints = (),
            keepdims: bool = True,
            noop_with_empty_axes: bool = False,
        ) -> Variable:
            if given is not None and given.shape != [0]:
                axes = integers(given, "axes")
            if not axes and not noop_with_empty_axes:
                axes = tuple(range(x.ndim))
            distinct = sorted({normalize_axis(axis, x.ndim) for axis in axes})
            return cast_to(reduction(x, tuple(distinct), bool(keepdims)), x.dtype)

        return reduction

    return register


def _reduced(kind: str, x: Variable, axes: Ints, keepdim: bool) -> Variable:
    if axes and x.meta.contents:
        # Pairwise ops preserve symbolic sizes, which a reduction op would not.
        result = functools.reduce(_PAIRWISE[kind], x)
        return tensor.reshape(result, [1]) if keepdim else result
    return apply(kind, x, axes=axes, keepdim=keepdim)


def _floating(x: Variable) -> Variable:
    return widened(x) if x.dtype in FLOATS else x.astype(FLOAT64)


def _extreme(kind: str, x: Variable, axes: Ints, keepdim: bool) -> Variable:
    if x.dtype == BOOL:
        return apply("any" if kind == "max" else "all", x, axes=axes, keepdim=keepdim)
    if axes and x.meta.contents:
        return _reduced(kind, x, axes, keepdim)
    return apply(kind, x, axes=axes, keepdim=keepdim, allow_empty=True)


_reduces("ReduceSum")(functools.partial(_reduced, "sum"))
_reduces("ReduceProd")(functools.partial(_reduced, "prod"))
_reduces("ReduceMax")(functools.partial(_extreme, "max"))
_reduces("ReduceMin")(functools.partial(_extreme, "min"))


@_reduces("ReduceMean")
def mean(x: Variable, axes: Ints, keepdim: bool) -> Variable:
    if x.dtype in FLOATS:
        return apply("mean", x, axes=axes, keepdim=keepdim)
    total = _reduced("sum", x, axes, keepdim)
    return divide(total, cast_to(apply("count", x, axes=axes, dtype=INT64), accumulator_dtype(x.dtype)))


@_reduces("ReduceL1")
def sum_of_magnitudes(x: Variable, axes: Ints, keepdim: bool) -> Variable:
    return _reduced("sum", abs(x), axes, keepdim)


@_reduces("ReduceSumSquare")
def sum_of_squares(x: Variable, axes: Ints, keepdim: bool) -> Variable:
    return _reduced("sum", tensor.square(widened(x)), axes, keepdim)


@_reduces("ReduceL2")
def length(x: Variable, axes: Ints, keepdim: bool) -> Variable:
    return vector_norm(_floating(x), 2, axes, keepdim) if axes else abs(x)


@_reduces("ReduceLogSum")
def log_of_sum(x: Variable, axes: Ints, keepdim: bool) -> Variable:
    return tensor.log(_reduced("sum", _floating(x), axes, keepdim))


@_reduces("ReduceLogSumExp")
def log_sum_exp(x: Variable, axes: Ints, keepdim: bool) -> Variable:
    return tensor.logsumexp(_floating(x), axes, keepdim) if axes else x


def _position(find: Callable[..., Variable]) -> Callable[..., Variable]:
    def importer(
        x: Variable, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
    ) -> Variable:
        axis = normalize_axis(axis, x.ndim)
        if not select_last_index:
            return find(x, axis, keepdims)
        last: Variable = size_of(x, axis) - 1 - find(tensor.flip(x, axis), axis, keepdims)
        return last

    return importer


imports("ArgMax")(_position(tensor.argmax))
imports("ArgMin")(_position(tensor.argmin))


def _one_axis(axis: Variable, x: Variable) -> int:
    (given,) = integers(axis, "an axis")
    return normalize_axis(given, x.ndim)


@imports("CumSum")
def running_sum(x: Variable, axis: Variable, *, exclusive: bool = False, reverse: bool = False) -> Variable:
    return apply("cumsum", x, axis=_one_axis(axis, x), exclusive=bool(exclusive), reverse=bool(reverse))


@imports("CumProd")
def running_product(
    x: Variable, axis: Variable, *, exclusive: bool = False, reverse: bool = False
) -> Variable:
    along = _one_axis(axis, x)
    factors = tensor.flip(x, along) if reverse else x
    if exclusive:
        is_first = apply("positions", x, axis=along) == 0
        factors = tensor.where(is_first, 1, tensor.roll(factors, 1, along))
    products = tensor.cumprod(factors, along)
    return tensor.flip(products, along) if reverse else products


@imports("LogCumSumExp")
def running_log_sum_exp(x: Variable, *, axis: int = 0) -> Variable:
    return tensor.logcumsumexp(x, normalize_axis(axis, x.ndim))


@imports("TopK")
def top_of_attribute(x: Variable, *, k: int, axis: int = -1) -> tuple[Variable, Variable]:
    return tensor.topk(x, k, axis)


@imports("TopK", since=10)
def top(
    x: Variable, k: Variable, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Variable, Variable]:
    """The result is always sorted, which is also valid where `sorted` is off."""
    count = known_number(k)
    return tensor.topk(x, k.reshape([]) if count is None else int(count), axis, bool(largest))


@imports("Unique")
def unique(x: Variable, *, axis: int | None = None, sorted: bool = True) -> list[Variable]:
    values, firsts, inverse, counts = tensor.unique(x, True, True, True, axis)
    if sorted:
        return [values, firsts, inverse, counts]
    order = tensor.argsort(firsts)
    return [
        tensor.gather(values, order, axis or 0),
        tensor.gather(firsts, order),
        tensor.gather(tensor.argsort(order), inverse),
        tensor.gather(counts, order),
    ]


@imports("NonZero")
def nonzero(x: Variable) -> Variable:
    return apply("nonzero", x).T
