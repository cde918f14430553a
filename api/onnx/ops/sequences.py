"""The ops on sequences and optionals."""

from typing import Any

from oarlock import tensor
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.dtypes import INT64
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.importing.shapes import entries, is_exactly, only_entry
from oarlock.importing.values import known
from oarlock.onnx.containers import Operand, Optional, as_list, as_optional, as_tensor, element_of
from oarlock.onnx.ops.control_flow import append_loop
from oarlock.onnx.table import Subgraph, imports
from oarlock.tensor.lists import Stack, TensorList

# A split into more pieces than this is not written out piece by piece, even if their number is known.
_MOST_LISTED = 64


def _integer(x: Operand, what: str) -> Any:
    number = only_entry(as_tensor(x), what)
    return number if isinstance(number, int) else cast_to(number, INT64)


@imports("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> TensorList:
    return TensorList()


@imports("SequenceConstruct")
def sequence_construct(*elements: Variable) -> TensorList:
    return TensorList.of(elements)


@imports("SequenceLength")
def sequence_length(sequence: Operand) -> Variable:
    return full((), as_list(sequence).length, INT64)


@imports("SequenceAt")
def sequence_at(sequence: Operand, position: Operand) -> Variable:
    return as_list(sequence).at(_integer(position, "a position"))


@imports("SequenceInsert")
def sequence_insert(sequence: Operand, x: Operand, position: Operand | None = None) -> TensorList:
    where = None if position is None else _integer(position, "a position")
    return as_list(sequence).inserted(as_tensor(x), where)


@imports("SequenceErase")
def sequence_erase(sequence: Operand, position: Operand | None = None) -> TensorList:
    return as_list(sequence).erased(-1 if position is None else _integer(position, "a position"))


@imports("ConcatFromSequence")
def concat_from_sequence(sequence: Operand, *, axis: int, new_axis: bool = False) -> Variable:
    return as_list(sequence).joined(axis, bool(new_axis))


def _uniform_length(lengths: Variable) -> int | None:
    op = lengths.op
    if op is None or op.type != "fill_constant" or op.inputs.get("ValueTensor") or op.attr("value") < 0:
        return None
    return int(op.attr("value"))


@imports("SplitToSequence")
def split_to_sequence(
    x: Variable, split: Variable | None = None, *, axis: int = 0, keepdims: bool = True
) -> TensorList:
    """The standard ignores `keepdims` beside a `split`, but PyTorch's `unbind` counts on it beside a 1."""
    axis = normalize_axis(axis, x.ndim)
    if split is not None and split.ndim:
        # PyTorch's `repeat_interleave` splits by many ones, and counts on the known size of the pieces.
        if (each := _uniform_length(split)) is not None:
            pieces = tensor.unflatten(x, axis, [size_of(split, 0), each])
            return TensorList((Stack(tensor.moveaxis(pieces, axis, 0)),))
        if not (0 < split.shape[0] <= _MOST_LISTED and split.meta.is_tiny):
            return TensorList.split(x, cast_to(split, INT64), axis)
        if (given := known(split)) is not None and given.min() < 0:
            raise ValueError(f"no piece can have a negative length, but the lengths are {given.tolist()}")
        return TensorList.of(tensor.split(x, entries(split, "lengths"), axis))
    length, total = 1 if split is None else _integer(split, "a length"), size_of(x, axis)
    if is_exactly(length, 1):
        return TensorList(
            (Stack(tensor.moveaxis(tensor.unsqueeze(x, axis + 1) if keepdims else x, axis, 0)),)
        )
    if isinstance(length, int) and length < 1:
        raise ValueError(f"the length of a piece must be positive, but it is {length}")
    if isinstance(length, int) and isinstance(total, int) and 0 < total <= _MOST_LISTED * length:
        lengths = [min(length, total - start) for start in range(0, total, length)]
        return TensorList.of(tensor.split(x, lengths, axis))
    length = full((), length, INT64)
    length = apply("require_elements", length, length > 0, rule="the length of a piece must be positive")
    return TensorList.split(x, tensor.minimum(total - tensor.arange(0, total, length, INT64), length), axis)


@imports("SequenceMap")
def sequence_map(sequence: Operand, *others: Operand, body: Subgraph) -> list[Operand]:
    inputs = [first := as_list(sequence), *map(element_of, others)]
    count = full((), first.length, INT64)
    for each in inputs[1:]:
        if isinstance(each, TensorList):
            rule = "the sequences must have one length"
            count = apply("require_elements", count, count == each.length, rule=rule)

    def step(number: Variable, holds: Variable, *outputs: Operand) -> list[Operand]:
        results = body.operands(
            [each.at(number) if isinstance(each, TensorList) else each for each in inputs]
        )
        pairs = zip(outputs, results, strict=True)
        return [holds, *(as_list(output).inserted(as_tensor(result)) for output, result in pairs)]

    empty: list[Operand] = [TensorList()] * body.output_count
    return append_loop(count, None, empty, step)[0] if first.parts else empty


@imports("Optional")
def optional(element: Operand | None = None, *, type: Any = None) -> Optional:
    return as_optional(element)


@imports("OptionalHasElement")
def optional_has_element(operand: Operand | None = None) -> Variable:
    return as_optional(operand).is_present


@imports("OptionalGetElement")
def optional_get_element(operand: Operand) -> Operand:
    return element_of(operand)
