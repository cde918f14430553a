"""Functions that make a tensor from numbers, arrays and sizes."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from oarlock.arguments import Operand, Shape, Size, Tensor, as_number, as_shape, as_size, as_variable, refuse
from oarlock.framework import dtype_or_default
from oarlock.graph import builder
from oarlock.graph.dtypes import BOOL, FLOAT64, FLOATS, INT64, DType, accumulator_dtype, as_dtype
from oarlock.graph.indexing import admit_gradient
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.program import Variable
from oarlock.tensor.manipulation import expand, flatten, stack, unsqueeze
from oarlock.tensor.sized import arange

__all__ = [
    "assign",
    "clone",
    "empty",
    "empty_like",
    "eye",
    "fill_constant",
    "full",
    "full_like",
    "linspace",
    "logspace",
    "meshgrid",
    "ones",
    "ones_like",
    "to_tensor",
    "zeros",
    "zeros_like",
]

_PLACE_ADVICE = "the executor's place decides where tensors live"


def full(shape: Shape, fill_value: Operand, dtype: Any = None, name: str | None = None) -> Variable:
    value = fill_value if isinstance(fill_value, Variable) else as_number(fill_value, "the fill value")
    if dtype is None and isinstance(value, bool):
        dtype = BOOL
    return builder.full(as_shape(shape), value, dtype_or_default(dtype))


def zeros(shape: Shape, dtype: Any = None, name: str | None = None) -> Variable:
    return full(shape, 0, dtype)


def ones(shape: Shape, dtype: Any = None, name: str | None = None) -> Variable:
    return full(shape, 1, dtype)


def full_like(x: Tensor, fill_value: Operand, dtype: Any = None, name: str | None = None) -> Variable:
    x = as_variable(x)
    return full(builder.shape_of(x), fill_value, x.dtype if dtype is None else dtype)


def zeros_like(x: Tensor, dtype: Any = None, name: str | None = None) -> Variable:
    return full_like(x, 0, dtype)


def ones_like(x: Tensor, dtype: Any = None, name: str | None = None) -> Variable:
    return full_like(x, 1, dtype)


def empty(shape: Shape, dtype: Any = None, name: str | None = None) -> Variable:
    """Zeros, so that no run depends on what memory held before."""
    return zeros(shape, dtype)


def empty_like(x: Tensor, dtype: Any = None, name: str | None = None) -> Variable:
    return zeros_like(x, dtype)


def clone(x: Tensor, name: str | None = None) -> Variable:
    return as_variable(x).clone()


def _counter(count: Size, what: str, dtype: DType = INT64) -> Variable:
    """0, 1, 2 and so on. Unlike `arange`, it refuses a count that is negative or not whole."""
    size = as_size(count, what)
    if isinstance(size, int) and size < 0:
        raise ValueError(f"{what} cannot be negative, but it is {size}")
    return arange(size if isinstance(size, int) else builder.size_of(zeros([size]), 0), dtype=dtype)


def eye(
    num_rows: Size, num_columns: Size | None = None, dtype: Any = None, name: str | None = None
) -> Variable:
    rows = _counter(num_rows, "num_rows")
    columns = rows if num_columns is None else _counter(num_columns, "num_columns")
    return (unsqueeze(rows, 1) == columns).astype(dtype_or_default(dtype))


def _evenly(start: Operand, stop: Operand, num: Size, dtype: DType) -> Variable:
    """In float64, and counted from the nearer end, so that both ends are exact."""
    first, last = (full((), each, FLOAT64) for each in (start, stop))
    if dtype not in FLOATS:
        first, last = (each.astype(accumulator_dtype(dtype)).astype(FLOAT64) for each in (first, last))
    steps = _counter(num, "num", FLOAT64)
    gaps = builder.apply("count", steps, axes=(0,), dtype=FLOAT64) - 1
    step = (last - first) / builder.elementwise("maximum", gaps, 1)
    return choose(steps * 2 <= gaps, first + step * steps, last - step * (gaps - steps))


def linspace(
    start: Operand, stop: Operand, num: Size, dtype: Any = None, name: str | None = None
) -> Variable:
    """`num` evenly spaced values, both ends included. An integer `dtype` truncates the ends first."""
    dtype = dtype_or_default(dtype)
    return _evenly(start, stop, num, dtype).astype(dtype)


def logspace(
    start: Operand, stop: Operand, num: Size, base: Operand = 10.0, dtype: Any = None, name: str | None = None
) -> Variable:
    """`base` to the power of `num` evenly spaced exponents."""
    dtype = dtype_or_default(dtype)
    return (full((), base, FLOAT64) ** _evenly(start, stop, num, dtype)).astype(dtype)


def meshgrid(*args: Any, **kwargs: str | None) -> list[Variable]:
    """Each vector, repeated along the axes of the others. `indexing="xy"` swaps the first two axes."""
    if unknown := kwargs.keys() - {"name", "indexing"}:
        raise TypeError(f"meshgrid takes the keywords name and indexing, but got {min(unknown)}")
    indexing = kwargs.get("indexing")
    given = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
    vectors = [as_variable(each, "each input of meshgrid") for each in given]
    if not vectors or any(each.ndim > 1 for each in vectors):
        raise ValueError(f"meshgrid needs one or more vectors, but got {vectors}")
    if indexing not in ("ij", "xy", None):
        raise ValueError(f"indexing must be 'ij' or 'xy', but it is {indexing!r}")
    vectors, axes = [flatten(each) for each in vectors], list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    sizes = [builder.size_of(vectors[axis], 0) for axis in axes]
    return [
        expand(unsqueeze(vector, [other for other in range(len(axes)) if other != axis]), sizes)
        for vector, axis in zip(vectors, axes, strict=True)
    ]


def on_host(wanted: bool) -> AbstractContextManager[None]:
    """If `wanted`, ops made inside the `with` block run on the CPU whatever the executor's place."""
    return builder.building(device="cpu") if wanted else nullcontext()


def fill_constant(
    shape: Shape,
    dtype: Any,
    value: Operand,
    force_cpu: bool = False,
    out: Variable | None = None,
    place: object = None,
    name: str | None = None,
) -> Variable:
    refuse("fill_constant", _PLACE_ADVICE, place=place)
    with on_host(force_cpu):
        result = full(shape, value, dtype)
        return result if out is None else assign(result, out)


def assign(x: Any, output: Variable | None = None) -> Variable:
    """A copy of `x`, in `output` if that is given. A lone number has shape [1], as in Paddle."""
    if output is not None and not isinstance(output, Variable):
        raise TypeError(f"output must be a variable, not {type(output).__name__}")
    if not isinstance(x, Variable | np.ndarray):
        x = _from_values([x] if np.isscalar(x) else x, None if output is None else output.dtype)
    if output is not None and output.persistable and isinstance(x, Variable) and -1 in x.shape:
        x = x if -1 in output.shape else with_shape_of(x, output, f"state {output.name!r} keeps its shape")
    if output is not None:
        admit_gradient(output, x)
    return builder.append_op("assign", [x], {}, None if output is None else [output]).outputs[0]


def _holds_variables(data: Any, dtype: Any = None) -> bool:
    if isinstance(data, Variable):
        return dtype is None or data.dtype == dtype
    return isinstance(data, list | tuple) and any(_holds_variables(each, dtype) for each in data)


def _from_values(data: Any, dtype: Any) -> Variable:
    """A tensor of nested lists of numbers and variables."""
    if isinstance(data, Variable):
        return data.astype(data.dtype if dtype is None else dtype)
    if _holds_variables(data):
        # Python floats beside a float64 variable must not pass through the default dtype.
        dtype = FLOAT64 if dtype is None and _holds_variables(data, FLOAT64) else dtype
        return stack([to_tensor(each, dtype, stop_gradient=False) for each in data])
    return builder.literal(np.asarray(data, None if dtype is None else as_dtype(dtype)))


def to_tensor(data: Any, dtype: Any = None, place: object = None, stop_gradient: bool = True) -> Variable:
    """Python floats take the default dtype; NumPy values and variables keep theirs."""
    refuse("to_tensor", _PLACE_ADVICE, place=place)
    is_python = not isinstance(data, np.ndarray | np.generic) and not _holds_variables(data)
    if dtype is None and is_python and np.asarray(data).dtype == FLOAT64:
        dtype = dtype_or_default(None)
    result = _from_values(data, dtype)
    result.stop_gradient = stop_gradient
    return result
