"""Ops that all ranks of a job run together.

They count as side effects, so no plan drops, merges or reorders them, whatever it fetches. A `label` says
what each tensor is, after a heading if any. Ranks compare it along with the shapes, and errors quote it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.graph.builder import append_op
from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import NUMBERS, UINT8
from oarlock.graph.kinds import Parts, SparseRows, WholeOp
from oarlock.graph.layouts import NCHW
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_size, unknown_size

Label = tuple[str, ...]
REDUCTIONS = ("sum", "max", "min", "prod")


class Collective(OpDefinition):
    inputs: tuple[Slot, ...] = (Slot("X", many=True),)
    outputs: tuple[Slot, ...] = (Slot("Out", many=True),)
    has_side_effects = True

    def get_expected_kernel_type(
        self, backend: str, inputs: Mapping[str, Sequence[TensorMeta]], outputs: Sequence[TensorMeta]
    ) -> KernelKey:
        """Asks for row-major inputs, because the transport sends raw memory and all ranks must agree."""
        return super().get_expected_kernel_type(backend, inputs, outputs)._replace(layout=NCHW)

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "it talks to the other ranks"


def _require_numbers(tensors: Sequence[TensorMeta]) -> None:
    for each in tensors:
        require_dtype(each, NUMBERS)
        require_dtype(each, [tensors[0].dtype], "each tensor of a bucket")


@define_op
class AllReduce(Collective):
    """Combines the ranks' tensors, element by element."""

    name = "all_reduce"
    inputs, outputs = (Slot("X"),), (Slot("Out"),)

    def infer_meta(self, x: TensorMeta, *, reduction: str, label: Label) -> TensorMeta:
        _require_numbers([x])
        if reduction not in REDUCTIONS:
            raise ValueError(f"the reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}")
        return x

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, *, reduction: str, label: Label
    ) -> Variable:
        """Every rank's result depends on this rank's tensor, so the gradients are all-reduced too."""
        if reduction != "sum":
            raise NotImplementedError("only a sum has a gradient; set stop_gradient on its output")
        return append_op(self.name, [grad], {"reduction": "sum", "label": (f"{x.name}@GRAD",)}).outputs[0]


@define_op
class AllReduceStart(Collective):
    """Starts an asynchronous sum of a bucket of tensors. Its empty result only orders the wait after it."""

    name = "all_reduce_start"
    outputs = (Slot("Ticket"),)

    def infer_meta(self, tensors: list[TensorMeta], *, label: Label) -> TensorMeta:
        _require_numbers(tensors)
        return TensorMeta((0,), UINT8)


@define_op
class AllReduceWait(Collective):
    """Waits for the sums that the start with this `label` began. It reads `X` only to keep that alive."""

    name = "all_reduce_wait"
    inputs = (Slot("X", many=True), Slot("Ticket", "metadata"))

    def infer_meta(self, tensors: list[TensorMeta], ticket: TensorMeta, *, label: Label) -> list[TensorMeta]:
        _require_numbers(tensors)
        return tensors


@define_op
class Broadcast(Collective):
    """The tensors as rank `source` has them. Their dtypes may differ."""

    name = "broadcast"

    def infer_meta(self, tensors: list[TensorMeta], *, source: int, label: Label) -> list[TensorMeta]:
        return tensors


@define_op
class AllGather(Collective):
    """The tensors of the job's `ranks` ranks, stacked."""

    name = "all_gather"
    inputs, outputs = (Slot("X"),), (Slot("Out"),)

    def infer_meta(self, x: TensorMeta, *, ranks: int, label: Label) -> TensorMeta:
        return TensorMeta((ranks, *x.shape), x.dtype)


@define_op
class AllGatherRows(Collective):
    """For each tensor, the rows of all ranks, one rank after another. Each rank has a count of its own.

    For one SelectedRows, that is the sum over the ranks. In a plan the op then takes the values and the row
    numbers, with `is_sparse`.
    """

    name = "all_gather_rows"
    infers_kinds = True

    def infer_meta(
        self, tensors: list[TensorMeta], *, label: Label, is_sparse: bool = False
    ) -> list[TensorMeta]:
        if len(tensors) == 1 and tensors[0].is_sparse:
            return tensors
        for each in tensors:
            if not (each.is_dense and each.rank and same_size(each.shape[0], tensors[0].shape[0])):
                raise ValueError("it takes one SelectedRows, or dense tensors that have equally many rows")
        rows = unknown_size("gathered_rows")
        return [TensorMeta((rows, *each.shape[1:]), each.dtype) for each in tensors]

    def take_apart(self, whole: WholeOp, tensors: list[Parts], *, label: Label) -> Any:
        if not isinstance(sparse := tensors[0], SparseRows):
            return whole.dense(tensors)
        # The height is part of what the ranks compare, so that every row that arrives is in range.
        attributes = {"label": (f"{label[0]} of height {sparse.height}", "its rows"), "is_sparse": True}
        values, rows = append_op(self.name, [[sparse.values, sparse.rows]], attributes).outputs
        return sparse._replace(values=values, rows=rows)


@define_op
class CompareWeights(Collective):
    """Raises on every rank if the ranks differ in the learning rate, or in a newly set or loaded tensor.

    It runs after a step's gradients and before its updates, so it also keeps a step that has failed on one
    rank's device from changing any rank's state. `key` identifies this use of the op.
    """

    name = "compare_weights"
    inputs = (Slot("X", many=True), Slot("LearningRate", "host", optional=True))

    def infer_meta(
        self, tensors: list[TensorMeta], rate: TensorMeta | None, *, label: Label, key: int
    ) -> list[TensorMeta]:
        return []
