"""Defining an op. The built-in ops are made with these same names; docs/custom-ops.md is the guide."""

from oarlock.graph.builder import append_op, apply, shape_of
from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype, size_slot, sizes_slots
from oarlock.graph.dtypes import FLOATS, INTEGERS, NUMBERS
from oarlock.graph.ir import formula
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.ops.elementwise import ElementwiseOp
from oarlock.graph.sizes import at_least, broadcast_shapes, derive, same_shape, same_size, unknown_size
from oarlock.kernels.registry import register_kernel

__all__ = [
    "FLOATS",
    "INTEGERS",
    "NUMBERS",
    "ElementwiseOp",
    "KernelKey",
    "OpDefinition",
    "Slot",
    "TensorMeta",
    "append_op",
    "apply",
    "at_least",
    "broadcast_shapes",
    "define_op",
    "derive",
    "formula",
    "register_kernel",
    "require_dtype",
    "same_shape",
    "same_size",
    "shape_of",
    "size_slot",
    "sizes_slots",
    "unknown_size",
]
