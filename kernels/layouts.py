"""Conversions between an array and its memory.

An array always has its logical shape. One that is not row-major is a transposed view of row-major memory.
"""

from oarlock.graph.layouts import inverse
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array


def as_logical(memory: Array, meta: TensorMeta) -> Array:
    return memory.transpose(inverse(meta.axis_order)) if meta.axis_order else memory


def as_memory(array: Array, meta: TensorMeta) -> Array:
    return array.transpose(meta.axis_order) if meta.axis_order else array
