"""Tensor arrays, as a .json has them. A write changes the array itself, even one from outside its block."""

from oarlock import tensor
from oarlock.graph.program import Variable
from oarlock.importing.paddle.operands import Sizes, sizes
from oarlock.importing.paddle.table import DTypeName, imports
from oarlock.tensor.array import TensorArray
from oarlock.tensor.manipulation import tensor_array_to_tensor


@imports("create_array")
def create_array(*, dtype: DTypeName) -> TensorArray:
    return tensor.create_array(dtype)


@imports("array_write_")
def array_write(array: TensorArray, x: Variable, position: Variable) -> TensorArray:
    return tensor.array_write(x, position, array)


@imports("array_read")
def array_read(array: TensorArray, position: Variable) -> Variable:
    return tensor.array_read(array, position)


@imports("slice_array_dense")
def element(array: TensorArray, starts: Sizes) -> Variable:
    """A negative position counts from the end."""
    (position,) = sizes(starts, "a position")
    if isinstance(position, Variable):
        position = position.astype("int64")
        position = tensor.where(position < 0, position + tensor.array_length(array), position)
    elif position < 0:
        position = tensor.array_length(array) + position
    return tensor.array_read(array, position)


@imports("array_length")
def array_length(array: TensorArray) -> Variable:
    return tensor.array_length(array)


@imports("array_to_tensor")
def array_to_tensor(array: TensorArray, *, axis: int, use_stack: bool) -> tuple[Variable, Variable]:
    return tensor_array_to_tensor(array, axis, bool(use_stack))
