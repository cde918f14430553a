"""Declaring inputs and state, and making tensors."""

import math
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from oarlock import static, tensor
from oarlock.arguments import Operand, Shape, Size, Tensor, as_sequence, as_variable, refuse
from oarlock.fluid.core import VarDesc
from oarlock.fluid.layers.conventions import batch_sized, into
from oarlock.graph.builder import current_block
from oarlock.graph.dtypes import as_dtype
from oarlock.graph.program import Variable
from oarlock.nn.parameters import create_global_var, create_parameter
from oarlock.tensor import cast, linspace
from oarlock.tensor.creation import on_host

__all__ = [
    "assign",
    "cast",
    "create_global_var",
    "create_parameter",
    "create_tensor",
    "data",
    "diag",
    "eye",
    "fill_constant",
    "fill_constant_batch_size_like",
    "linspace",
    "ones",
    "ones_like",
    "range",
    "zeros",
    "zeros_like",
]


def data(
    name: str,
    shape: Sequence[SupportsIndex | None],
    append_batch_size: bool = True,
    dtype: Any = "float32",
    lod_level: int = 0,
    type: str = VarDesc.VarType.LOD_TENSOR,
    stop_gradient: bool = True,
) -> Variable:
    """`shape` is that of one sample, unless it has an open size or `append_batch_size` is off."""
    refuse("layers.data", type=type != VarDesc.VarType.LOD_TENSOR)
    if not isinstance(append_batch_size, bool | int):
        raise TypeError(f"the third argument is append_batch_size, not {append_batch_size!r}; write dtype=")
    sizes = as_sequence(shape)
    is_sample = append_batch_size and not any(size in (None, -1) for size in sizes)
    variable = static.data(name, [None, *sizes] if is_sample else sizes, dtype, lod_level)
    variable.stop_gradient = stop_gradient
    return variable


def create_tensor(dtype: Any, name: str | None = None, persistable: bool = False) -> Variable:
    """A variable for a later layer to write, which gives it its shape."""
    refuse("create_tensor", "use create_global_var, which takes a shape", persistable=persistable)
    return current_block().create_var(name, [], dtype)


def assign(input: Any, output: Variable | None = None) -> Variable:
    if output is None or not isinstance(input, Variable | np.ndarray):
        return into(output, tensor.assign(input))
    return into(output, as_variable(input))


def fill_constant(
    shape: Shape,
    dtype: Any,
    value: Operand,
    force_cpu: bool = False,
    out: Variable | None = None,
    name: str | None = None,
) -> Variable:
    """For an integer dtype, a fraction in `value` is dropped."""
    if isinstance(value, float) and math.isfinite(value) and as_dtype(dtype).kind in "iu":
        value = int(value)
    with on_host(force_cpu):
        return into(out, tensor.full(shape, value, dtype))


def fill_constant_batch_size_like(
    input: Tensor,
    shape: Shape,
    dtype: Any,
    value: Operand,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    force_cpu: bool = False,
) -> Variable:
    return fill_constant(batch_sized(input, shape, input_dim_idx, output_dim_idx), dtype, value, force_cpu)


def zeros(shape: Shape, dtype: Any, force_cpu: bool = False, name: str | None = None) -> Variable:
    return fill_constant(shape, dtype, 0, force_cpu)


def ones(shape: Shape, dtype: Any, force_cpu: bool = False) -> Variable:
    return fill_constant(shape, dtype, 1, force_cpu)


def zeros_like(x: Tensor, out: Variable | None = None) -> Variable:
    return into(out, tensor.zeros_like(x))


def ones_like(x: Tensor, out: Variable | None = None) -> Variable:
    return into(out, tensor.ones_like(x))


def range(start: Any, end: Any, step: Any, dtype: Any, name: str | None = None) -> Variable:
    return tensor.arange(start, end, step, dtype)


def eye(
    num_rows: Size,
    num_columns: Size | None = None,
    batch_shape: Sequence[int] | None = None,
    dtype: Any = "float32",
    name: str | None = None,
) -> Variable:
    matrix = tensor.eye(num_rows, num_columns, dtype)
    return matrix if batch_shape is None else tensor.expand(matrix, [*batch_shape, -1, -1])


def diag(diagonal: Tensor) -> Variable:
    return tensor.diagflat(diagonal)
