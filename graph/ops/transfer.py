"""The ops that the planner inserts to move a tensor. A dtype transform is the ordinary `cast`."""

from collections.abc import Mapping
from typing import Any

from oarlock.graph.definition import OpDefinition, define_op
from oarlock.graph.dtypes import ALL
from oarlock.graph.ir.formula import Expression
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.layouts import NHWC
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import ElementwiseOp


@define_op
class TransferLayout(ElementwiseOp):
    """The same logical tensor, laid out in memory as `layout` says."""

    name = "transfer_layout"
    accepts = ALL

    def formula(self, x: Expression, *, layout: str) -> Expression:
        return x

    def lower(self, loops: Loops, out: TensorMeta, *operands: Strided, **attributes: Any) -> Strided:
        """Copies nothing if the view already has that layout, or if the back end reads it well in place."""
        (x,) = operands
        is_thin = out.layout == NHWC and loops.backend.reads_in_place(x.shape[1])
        if x.is_contiguous_in(out.memory_order) or is_thin:
            return x
        return super().lower(loops, out, x, **attributes)

    def infer_layout(self, kernel_layout: str, *operands: TensorMeta, **attributes: Any) -> str:
        return str(attributes["layout"])


@define_op
class Memcpy(OpDefinition):
    """Copies between the host and a device. It runs on the device's context in either direction."""

    name = "memcpy"

    def infer_meta(self, x: TensorMeta, *, to_host: bool) -> TensorMeta:
        return x

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "it is a copy between places"
