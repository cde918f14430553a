"""Decides which float32 nodes take their operands in 16 bits, as the op or else the executor asks.

It only sets `Node.precision`. Kernel selection and the transforms follow from that by the ops' usual rules.
"""

from typing import Any, Literal

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.graph.blocks import BlockOp
from oarlock.graph.definition import Slot, is_built_in
from oarlock.graph.dtypes import BYTES, FLOAT32, FLOATS, HALVES, DType, as_dtype
from oarlock.kernels.backend import backend_of
from oarlock.kernels.registry import kernels_of

PRECISIONS = ("float32", "bfloat16", "float16")


def as_precision(precision: Any) -> DType:
    """The dtype that a name or a dtype stands for, if an executor can have it as its precision."""
    try:
        if (dtype := as_dtype(precision)).name in PRECISIONS:
            return dtype
    except TypeError:
        pass
    raise ValueError(f"precision must be 'float32', 'bfloat16' or 'float16', but it is {precision!r}")


def precision_rule(node: Node) -> Literal["reduced", "free", "unchanged"]:
    """What a 16-bit precision does to a node.

    - "reduced": it multiplies float32 operands, and takes them in 16 bits if its back end can.
    - "free": it only moves float32 elements, so rounding them before it or after it gives the same bits.
      `choose_dtypes` may set its `precision` if all that read its results round them.
    - "unchanged": it keeps the dtypes that the program gave it.
    """
    if not node.outputs or any(each.meta.dtype != FLOAT32 for each in node.outputs):
        return "unchanged"
    if node.definition.takes_reduced_precision:
        return "reduced"
    floats = {value.meta.dtype for slot, value in node.reads() if slot.use == "data"}.intersection(FLOATS)
    is_free = floats == {FLOAT32} and only_moves_data(node) and not isinstance(node.definition, BlockOp)
    return "free" if is_free and node.type != "cast" else "unchanged"


def rounds_input(node: Node, slot: Slot, value: Value) -> bool:
    """Whether a node that has its kernel takes that input in its `precision`."""
    if node.precision is None or node.key is None:
        return False
    if node.definition.takes_reduced_precision:
        return (
            node.definition.get_kernel_type_for_var(slot.name, value.meta, node.key).dtype != node.precision
        )
    return slot.use == "data" and value.meta.dtype == FLOAT32


def only_moves_data(node: Node) -> bool:
    """Whether it has 16-bit kernels only because it does no arithmetic, as a reshape or a gather does.

    Of the built-in arithmetic only matmuls and their like have any, and those take rounded operands.
    """
    definition = node.definition
    if definition.takes_reduced_precision or definition.has_side_effects or not is_built_in(definition):
        return False
    return any(key.backend == "cpu" and key.dtype in HALVES for key in kernels_of(node.type))


def why_not_reduced(node: Node, dtype: DType) -> str | None:
    """Why the place of a node that `takes_reduced_precision` does not multiply operands of that dtype."""
    definition = node.definition
    call = definition.reduced_call(dtype, *definition.arguments(node.input_metas()), **node.attributes)
    return None if call is None else backend_of(node.place).why_not_reduced(call, dtype)


def _quantized_weights(flow: Dataflow) -> set[Value]:
    """The values that are the same in every run, and that come from tensors of bytes."""
    fixed = flow.unwritten()
    found = {value for value in fixed if value.meta.dtype in BYTES}
    for node in flow.nodes if found else ():
        inputs = [value for _, value in node.reads()]
        if fixed.issuperset(inputs) and not node.definition.has_side_effects:
            fixed.update(node.outputs)
            found.update(() if found.isdisjoint(inputs) else node.outputs)
    return found


def keep_weights_narrow(flow: Dataflow) -> None:
    """Rounding a quantized weight would keep a 16-bit copy of it, though the kernel can read it as it is."""
    quantized = _quantized_weights(flow)
    for node in flow.nodes:
        if node.type != "matmul" or node.inputs["Y"][0] not in quantized:
            continue
        is_reduced = node.precision is not None or node.outputs[0].meta.dtype in HALVES
        if is_reduced and backend_of(node.place).keeps_weights_narrow:
            node.precision, node.float32_reason = None, "its weight is quantized, and stays that small"


def choose_precisions(flow: Dataflow) -> None:
    for node in flow.nodes:
        dtype, reason = node.wanted_precision or (flow.precision, None)
        if precision_rule(node) == "reduced":
            node.float32_reason = reason if dtype == FLOAT32 else why_not_reduced(node, dtype)
            node.precision = None if node.float32_reason or dtype == FLOAT32 else dtype
