"""What fluid's layers have in common."""

from typing import Any

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_sequence, as_variable
from oarlock.graph.builder import apply, size_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis


def ranked(x: Variable) -> Variable:
    """`x`, with shape [1] if it has no axis."""
    return x if x.ndim else tensor.reshape(x, [1])


def into(out: Variable | None, value: Variable) -> Variable:
    """Writes `value` to `out`, if there is one. One that nothing has written yet takes its shape."""
    if out is None:
        return value
    if isinstance(out, Variable) and out.op is None and not (out.persistable or out.is_data):
        value = value if value.dtype == out.dtype else value.astype(out.dtype)
        out.meta = value.meta
    return tensor.assign(value, out)


def ids_of(input: Tensor, layer: str) -> Variable:
    """Ids without the last axis of size 1 that fluid's layers give them."""
    ids = as_variable(input)
    if ids.shape[-1:] != [1]:
        raise ValueError(f"layers.{layer} needs ids whose last size is 1, but got {ids!r}; use fluid.{layer}")
    return tensor.squeeze(ids, -1) if ids.ndim > 1 else ids


def batch_sized(input: Tensor, shape: Any, input_dim_idx: int, output_dim_idx: int) -> list[Any]:
    """`shape`, with one size taken from `input`. The batch of a LoD tensor is its sequences."""
    x, sizes = as_variable(input), as_sequence(shape)
    source = normalize_axis(as_integer(input_dim_idx, "input_dim_idx"), x.ndim)
    x = apply("lod_part", x, part="lengths") if x.lod_level and source == 0 else x
    sizes[normalize_axis(as_integer(output_dim_idx, "output_dim_idx"), len(sizes))] = size_of(x, source)
    return sizes


def as_matrix(x: Variable, axis: int) -> Variable:
    """The axes before `axis` as the rows, and the others as the columns."""
    if not 0 <= axis <= x.ndim:
        raise ValueError(f"{x!r} cannot be made a matrix at axis {axis}, which must be from 0 to {x.ndim}")
    x = tensor.unsqueeze(x, -1) if axis == x.ndim else tensor.flatten(x, axis) if axis < x.ndim - 1 else x
    return tensor.unsqueeze(x, 0) if axis == 0 else tensor.flatten(x, 0, axis - 1) if axis > 1 else x
