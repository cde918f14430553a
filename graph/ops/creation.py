"""Ops that make a tensor from attributes and sizes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph.builder import apply
from oarlock.graph.definition import OpDefinition, Slot, define_op, sizes_slots
from oarlock.graph.dtypes import INT64, DType, exact_number
from oarlock.graph.ir.formula import Expression, constant, position, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape, Size, at_least, format_shape, product, same_size


def checked_shape(shape: Shape) -> Shape:
    if not all(at_least(size, 0) for size in shape):
        raise ValueError(f"sizes cannot be negative, but the shape is {format_shape(shape)}")
    return shape


def lower_contents(loops: Loops, meta: TensorMeta) -> Strided:
    """A tensor whose elements follow from sizes. They reach its readers as kernel arguments."""
    assert meta.contents is not None
    *others, last = [constant(size, INT64) for size in meta.contents or [0]]

    def element() -> Expression:
        choices = enumerate(others)
        return functools.reduce(
            lambda rest, item: where(position().equals(item[0]), item[1], rest), choices, last
        )

    return loops.map(lambda: element().astype(meta.dtype), shape=meta.shape)


@define_op
class FillConstant(OpDefinition):
    name = "fill_constant"
    inputs = (Slot("ValueTensor", "scalar", optional=True), *sizes_slots("shape", "ShapeTensor"))

    def infer_meta(self, tensor: TensorMeta | None, *, shape: Shape, value: Any, dtype: DType) -> TensorMeta:
        if tensor is not None and not all(same_size(size, 1) for size in tensor.shape):
            raise ValueError(f"the value must have exactly one element, but it is {tensor}")
        exact_number(value, dtype)
        return TensorMeta(checked_shape(shape), dtype)

    def infer_contents(self, tensor: TensorMeta | None, *, shape: Any, value: Any, dtype: DType) -> Any:
        element = (int(value),) if tensor is None else tensor.contents
        return None if element is None else element * int(np.prod(shape))

    def lower(
        self, loops: Loops, out: TensorMeta, tensor: Strided | None, *, value: Any, dtype: DType, **_: Any
    ) -> Strided:
        if tensor is None:
            return loops.map(lambda: constant(value, dtype), shape=()).broadcast_to(out.shape)
        return loops.map(lambda element: element.astype(dtype), tensor.take_axes([])).broadcast_to(out.shape)

    def gradient(self, grad: Variable, out: Variable, tensor: Variable, **_: Any) -> Variable:
        total = apply("sum", grad, axes=tuple(range(grad.ndim)), keepdim=False)
        return apply("reshape", total, shape=(1,) * tensor.ndim)


@define_op
class AssignValue(OpDefinition):
    """A literal array."""

    name = "assign_value"
    inputs = ()

    def infer_meta(self, *, values: Any) -> TensorMeta:
        return TensorMeta(values.shape, values.dtype)

    def infer_contents(self, *, values: Any) -> Sequence[Size]:
        return [int(value) for value in values.flat]

    def constant(self, **attributes: Any) -> Any:
        return attributes["values"]


@define_op
class ShapeOf(OpDefinition):
    """The sizes of a tensor, always on the host."""

    name = "shape"
    inputs = (Slot("Input", "metadata"),)

    def infer_meta(self, x: TensorMeta) -> TensorMeta:
        return TensorMeta((x.rank,), INT64)

    def infer_contents(self, x: TensorMeta) -> Sequence[Size]:
        return x.shape

    def lower(self, loops: Loops, out: TensorMeta, x: Strided) -> Strided:
        return lower_contents(loops, TensorMeta(out.shape, INT64, x.shape))


@define_op
class Count(OpDefinition):
    """How many elements lie along `axes`, as a 0-d tensor of any dtype, made where it is read."""

    name = "count"
    inputs = (Slot("Input", "metadata"),)

    def infer_meta(self, x: TensorMeta, *, axes: tuple[int, ...], dtype: DType) -> TensorMeta:
        return TensorMeta((), dtype)

    def infer_contents(self, x: TensorMeta, *, axes: tuple[int, ...], dtype: DType) -> Sequence[Size]:
        return [product(x.shape[axis] for axis in axes)]

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, *, axes: tuple[int, ...], dtype: DType
    ) -> Strided:
        return loops.map(lambda: constant(product(x.shape[axis] for axis in axes), dtype), shape=())
