"""The table of translators, and the walk that applies it to a list of ops."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from oarlock.graph.blocks import BlockOp
from oarlock.graph.definition import DEFINITIONS, OpDefinition, as_list
from oarlock.graph.dtypes import FLOAT32, HALVES, INT64, DType
from oarlock.graph.errors import origin_of
from oarlock.graph.layer_paths import as_node_scope
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.collectives import Collective
from oarlock.graph.ops.elementwise import PromotingOp
from oarlock.graph.program import Operator
from oarlock.graph.sizes import is_static
from oarlock.onnx.exporting.nodes import Integer, OnnxTensor, constant, element, writer
from oarlock.onnx.exporting.subgraphs import argument

Function = TypeVar("Function", bound=Callable[..., Any])


class Translator(NamedTuple):
    function: Callable[..., Any]
    widens: bool


TRANSLATORS: dict[str, Translator] = {}
_RANDOM = "ONNX has no way to draw the same random numbers; feed them instead"
REFUSALS = {
    "next_key": _RANDOM,
    "uniform": _RANDOM,
    "gaussian": _RANDOM,
    "attention_grad": "only the planner makes it, of ops that can be exported",
    "bitcast": "ONNX's BitCast is newer than the opsets that can be written",
    "py_func": "it calls a Python function",
    **{
        name: "it talks to other ranks, which ONNX cannot; export a result that comes before it"
        for name, definition in DEFINITIONS.items()
        if isinstance(definition, Collective)
    },
}
NOT_DENSE = "ONNX has neither LoD nor SelectedRows; use dense tensors"


def translates(*op_types: str, widens: bool = True) -> Callable[[Function], Function]:
    """Registers a function that takes what a kernel does: the outputs' metas, the inputs and the attributes.

    Operands arrive promoted, and `OnnxTensor.widened` unless the op only moves elements. Results are cast to
    the outputs' dtypes. An attribute that was given as a tensor holds `Integer`s. The function refuses by
    raising NotImplementedError with the reason.
    """

    def register(function: Function) -> Function:
        TRANSLATORS.update(dict.fromkeys(op_types, Translator(function, widens)))
        return function

    return register


def translate(
    ops: Sequence[Operator], values: dict[str, OnnxTensor], wanted: Collection[str], fed: Collection[str] = ()
) -> None:
    """Translates the ops that the `wanted` variables need, and adds their results to `values`.

    A variable that is `fed` in place of what computes it keeps its value.
    """
    needed, kept = set(wanted), []
    for op in reversed(ops):
        if read := [index for index, name in enumerate(op.output_arg_names) if name in needed]:
            kept.append((op, read))
            needed.difference_update(op.output_arg_names)
            needed.update(op.input_arg_names)
    for op, read in reversed(kept):
        inputs = {slot: [values[name] for name in op.input(slot)] for slot in op.inputs}
        results = zip(op.output_arg_names, _translated(op, inputs, read), strict=True)
        values.update((name, result) for name, result in results if name not in fed)


def metas_of(values: Sequence[OnnxTensor]) -> list[TensorMeta]:
    return [replace(each.meta, dtype=each.dtype) for each in values if each.meta is not None]


def _translated(op: Operator, inputs: Mapping[str, list[OnnxTensor]], read: list[int]) -> list[OnnxTensor]:
    """The op's results. An unsupported op is recorded and gets stubs, so that one error can list them all."""
    definition, given = op.definition, {slot: metas_of(each) for slot, each in inputs.items()}
    # Shapes are inferred again, as in a plan, because a variable's meta is only that of its last write.
    metas, _ = definition.infer(given, op.attributes)
    if len(metas) == 1 and metas[0].contents is not None and is_static(metas[0].contents):
        return [constant(np.reshape(metas[0].contents, metas[0].shape), metas[0].dtype).like(metas[0])]  # type: ignore[arg-type]
    writer().stem = f"{op.name_scope}/{op.outputs[0].name}".lstrip("/")
    writer().scope = as_node_scope(op.nesting.path)
    try:
        if not all(meta.is_dense for each in (metas, *given.values()) for meta in each):
            raise NotImplementedError(NOT_DENSE)
        if op.type not in TRANSLATORS:
            raise NotImplementedError(REFUSALS.get(op.type, "ONNX has nothing that stands for it"))
        function, widens = TRANSLATORS[op.type]
        attributes = definition.fill_attributes(inputs, op.attributes, _integers)
        if isinstance(definition, BlockOp):
            attributes["read"] = read
        arguments = definition.arguments(_operands(definition, inputs, widens))
        results = as_list(function(definition.as_argument(metas), *arguments, **attributes))
    except NotImplementedError as error:
        writer().refuse(f"{op.type}: {error}", origin_of(op))
        results = [None] * len(metas)
    return [
        (argument(meta.dtype) if result is None else _as_result(result, meta.dtype)).like(meta)
        for result, meta in zip(results, metas, strict=True)
    ]


def _as_result(computed: OnnxTensor, dtype: DType) -> OnnxTensor:
    result = computed.astype(dtype)
    return replace(result, unrounded=computed) if dtype in HALVES and computed.dtype != dtype else result


def _integers(tensor: OnnxTensor) -> list[Integer]:
    assert tensor.meta is not None
    contents, wide = tensor.meta.contents or tensor.meta.unknown_contents("?"), tensor.astype(INT64)
    return [
        size if isinstance(size, int) else element(wide, index) if tensor.rank else wide
        for index, size in enumerate(contents)
    ]


def _operands(
    definition: OpDefinition, inputs: Mapping[str, list[OnnxTensor]], widens: bool
) -> dict[str, list[OnnxTensor]]:
    operands = dict(inputs)
    data = [slot for slot in inputs if definition.slot(slot).use == "data"]
    halves = [each.unrounded is not None for slot in data for each in inputs[slot] if each.dtype in HALVES]
    if definition.reads_rounded(halves) or isinstance(definition, BlockOp):
        operands.update({slot: [replace(each, unrounded=None) for each in inputs[slot]] for slot in data})
    # An op that only moves elements must not round them.
    widens = widens or any(each.unrounded is not None for slot in data for each in operands[slot])
    if isinstance(definition, PromotingOp):
        promoted = [slot for slot in data if slot not in definition.unpromoted]
        dtype = definition.common_dtype(*(meta for slot in promoted for meta in metas_of(inputs[slot])))
        dtype = FLOAT32 if widens and dtype in HALVES else dtype
        operands.update({slot: [each.astype(dtype) for each in operands[slot]] for slot in promoted})
    if widens:
        operands.update({slot: [each.widened() for each in operands[slot]] for slot in data})
    return operands
