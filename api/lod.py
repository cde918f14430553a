"""Making LoD tensors, and the functions that read SelectedRows."""

from typing import Any

import numpy as np

from oarlock.arguments import Tensor, as_variable
from oarlock.framework import dtype_or_default
from oarlock.graph.builder import apply
from oarlock.graph.places import Place
from oarlock.graph.program import Variable
from oarlock.kernels.context import HostArray
from oarlock.kernels.lod import Offsets, offsets_of_lengths, require_cover
from oarlock.kernels.selected_rows import SelectedRows
from oarlock.kernels.tensor import Tensor as LoDTensor

__all__ = [
    "LoDTensor",
    "SelectedRows",
    "create_lod_tensor",
    "get_tensor_from_selected_rows",
    "merge_selected_rows",
    "to_dense",
]


def _stacked(sequences: Any, offsets: Offsets) -> HostArray:
    """The rows of a list of sequences. Lone numbers become rows of one element, as in Paddle."""
    arrays = [np.asarray(sequence) for sequence in sequences]
    if any(array.ndim == 0 for array in arrays):
        raise TypeError(
            "a list must hold the sequences, as in [[1, 2], [3]]; give the rows alone as an array"
        )
    found, stated = [len(array) for array in arrays], np.diff(offsets[-1]).tolist()
    if found != stated:
        raise ValueError(f"the sequences have lengths {found}, but the last level of lengths is {stated}")
    # An empty list says nothing about the dtype or the shape of a row.
    telling = [array for array, given in zip(arrays, sequences, strict=True) if len(array) or array is given]
    rows = np.concatenate(telling) if telling else np.zeros(0, np.int64)
    if rows.dtype == np.float64 and not any(isinstance(each, np.ndarray) for each in sequences):
        rows = rows.astype(dtype_or_default(None))
    return rows[:, None] if rows.ndim == 1 else rows


def create_lod_tensor(data: Any, recursive_seq_lens: Any, place: Place | str | None = None) -> LoDTensor:
    """A copy of `data` with those sequence lengths, the outermost level first.

    `data` is an array or a tensor of all the rows, or a list of the innermost sequences.
    """
    offsets = offsets_of_lengths(recursive_seq_lens)
    if not offsets:
        raise ValueError("create_lod_tensor needs at least one level of lengths, as in [[2, 3]]")
    if isinstance(data, list | tuple):
        data = _stacked(data, offsets)
    elif not isinstance(data, np.ndarray | LoDTensor):
        raise TypeError(
            f"data must be an array, a LoDTensor or a list of sequences, not {type(data).__name__}"
        )
    tensor = LoDTensor()
    tensor.set(data, place)
    require_cover(offsets, tensor.shape(), "the tensor")
    tensor.offsets = offsets
    return tensor


def to_dense(x: Tensor, name: str | None = None) -> Variable:
    """The whole tensor that SelectedRows stands for, or a LoD tensor without its LoD."""
    x = as_variable(x)
    return apply("assign" if x.meta.is_dense else "to_dense", x)


def merge_selected_rows(x: Variable, name: str | None = None) -> Variable:
    """The same SelectedRows, with each row listed once and in ascending order."""
    return apply("merge_selected_rows", x)


def get_tensor_from_selected_rows(x: Variable, name: str | None = None) -> Variable:
    """The stored values, with a row for each that `x` lists."""
    return apply("get_tensor_from_selected_rows", x)
