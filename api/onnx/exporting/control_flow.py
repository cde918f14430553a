"""Branches and loops. Each translator is told which outputs are `read`, and gives None for the others.

A `scan` becomes a `Loop` too: a `Scan`'s state cannot change shape, and ONNX Runtime's fails on no steps.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from oarlock.graph.dtypes import BOOL
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Block
from oarlock.graph.sizes import Size, broadcast, is_static
from oarlock.onnx.exporting.indexing import gathered
from oarlock.onnx.exporting.movement import LONGEST, cut
from oarlock.onnx.exporting.nodes import (
    Integer,
    OnnxTensor,
    append_node,
    as_value,
    filled,
    larger,
    node,
    reshaped,
    shape_of,
    unsqueezed,
    where,
)
from oarlock.onnx.exporting.subgraphs import inner_nodes, loop, subgraph
from oarlock.onnx.exporting.table import translate, translates


def _called(block: Block, passed: Sequence[OnnxTensor], read: Sequence[int]) -> list[OnnxTensor]:
    values = {each.name: value for each, value in zip(block.arguments, block.taken(passed), strict=True)}
    names = [block.results[index].name for index in read]
    translate(block.ops, values, names)
    return [values[name] for name in names]


def _scalar(condition: OnnxTensor) -> OnnxTensor:
    return reshaped(condition, []).like(TensorMeta((), condition.dtype)) if condition.rank else condition


def _if(
    out: Sequence[TensorMeta], predicate: OnnxTensor, *branches: Callable[[], list[OnnxTensor]]
) -> list[OnnxTensor]:
    graphs, sides = {}, []
    for name, branch in zip(("then_branch", "else_branch"), branches, strict=True):
        with inner_nodes() as nodes:
            sides.append(branch())
        # Runtimes merge the two branches' shapes, so each declares only what holds for both.
        graphs[name] = subgraph(
            nodes, [], [each.like(meta) for each, meta in zip(sides[-1], out, strict=True)]
        )
    chosen = append_node("If", [_scalar(predicate)], [meta.dtype for meta in out], **graphs)
    return [
        first if first.name == second.name else result
        for first, second, result in zip(*sides, chosen, strict=True)
    ]


def _in_positions(count: int, read: list[int], results: list[OnnxTensor]) -> list[OnnxTensor | None]:
    return list(map(dict(zip(read, results, strict=True)).get, range(count)))


@translates("cond", widens=False)
def cond(
    out: list[TensorMeta],
    predicate: OnnxTensor,
    inputs: list[OnnxTensor],
    *,
    read: list[int],
    true_block: Block,
    false_block: Block,
) -> list[OnnxTensor | None]:
    branches = (functools.partial(_called, each, inputs, read) for each in (true_block, false_block))
    return _in_positions(len(out), read, _if([out[each] for each in read], predicate, *branches))


@translates("switch", widens=False)
def switch(
    out: list[TensorMeta], index: OnnxTensor, inputs: list[OnnxTensor], *, read: list[int], **blocks: Block
) -> list[OnnxTensor | None]:
    """A binary search, since ONNX has only `If`, and protobuf refuses graphs that nest some 30 deep."""
    number = _scalar(index)
    number = where(number < 0, as_value(len(blocks)), number)

    def among(first: int, end: int) -> list[OnnxTensor]:
        if end - first == 1:
            return _called(blocks[f"branch_{first}"], inputs, read)
        middle = (first + end) // 2
        is_before = (number < middle).like(TensorMeta((), BOOL))
        metas = [out[each] for each in read]
        return _if(metas, is_before, lambda: among(first, middle), lambda: among(middle, end))

    return _in_positions(len(out), read, among(0, len(blocks)))


def _grown(stack: OnnxTensor, piece: OnnxTensor) -> OnnxTensor:
    """The stack with one more piece, each padded with zeros to the larger."""
    parts = [stack.widened().like(None), unsqueezed(piece.widened(), [0])]
    sizes = larger(*map(shape_of, parts))
    pads = ((sizes - shape_of(each)) * [0, *[1] * piece.rank] for each in parts)
    padded = (
        node("Pad", each, node("Concat", [0] * (piece.rank + 1), pad, axis=0))
        for each, pad in zip(parts, pads, strict=True)
    )
    return node("Concat", *padded, axis=0).astype(stack.dtype)


def _repeated(
    out: list[TensorMeta],
    carried: list[OnnxTensor],
    others: Callable[[OnnxTensor], list[OnnxTensor]],
    body: Block,
    varying: Sequence[int],
    read: list[int],
    **steering: Any,
) -> tuple[list[OnnxTensor | None], dict[int, OnnxTensor]]:
    """Appends a loop, and returns its outputs and one iteration's piece of each stacked output.

    `others(iteration)` gives the body's arguments after the carried ones.
    """
    count, skipped = len(carried), int("condition" in steering)
    stacked = [index for index in read if index >= count]
    # ONNX stacks only pieces of one shape. Pieces that vary are appended to a loop-carried value.
    ragged = [index for index in stacked if varying and not is_static(out[index].shape[1:])]
    order = [*range(count), *ragged, *(index for index in stacked if index not in ragged)]
    pieces: dict[int, OnnxTensor] = {}

    def iterate(number: OnnxTensor, values: list[OnnxTensor]) -> list[OnnxTensor]:
        results = _called(
            body, [*values[:count], *others(number)], [*range(skipped), *(skipped + at for at in order)]
        )
        pieces.update(zip(order, results[skipped:], strict=True))
        for position, stack in enumerate(values[count:], skipped + count):
            results[position] = _grown(stack, results[position])
        for position, old in enumerate(values[:count], skipped):
            results[position] = results[position].like(old.meta)
        return [*map(_scalar, results[:skipped]), *results[skipped:]]

    first = [
        value.like(TensorMeta(own.meta.shape if varying else value.shape, value.dtype))
        for value, own in zip(carried, body.arguments, strict=False)
    ]
    for meta in (out[index] for index in ragged):
        first.append(
            filled([0, *(size if isinstance(size, int) else 0 for size in meta.shape[1:])], 0, meta.dtype)
        )
    outputs = dict(zip(order, loop(iterate, first, **steering), strict=True))
    return [outputs.get(index) for index in range(len(out))], {index: pieces[index] for index in stacked}


@translates("while", widens=False)
def while_(
    out: list[TensorMeta],
    condition: OnnxTensor,
    carried: list[OnnxTensor],
    captured: list[OnnxTensor],
    **attributes: Any,
) -> list[OnnxTensor | None]:
    return _repeated(out, carried, lambda _: captured, **attributes, condition=_scalar(condition))[0]


def _outer_size(size: Size, inputs: Sequence[OnnxTensor]) -> Integer | None:
    """A symbolic size of the body, computed from the loop's inputs, or None if they do not determine it."""
    if isinstance(size, int):
        return size
    for each in inputs:
        if size in each.shape:
            return each.size(each.shape.index(size))
    if size.symbol is None or size.symbol.function is not broadcast:
        return None
    first, second = (_outer_size(each, inputs) for each in size.symbol.arguments)
    return None if first is None or second is None else where(as_value(first).equals(1), second, first)


@translates("scan", widens=False)
def scan(
    out: list[TensorMeta],
    carried: list[OnnxTensor],
    scanned: list[OnnxTensor],
    captured: list[OnnxTensor],
    *,
    reverse: bool,
    **attributes: Any,
) -> list[OnnxTensor | None]:
    def others(iteration: OnnxTensor) -> list[OnnxTensor]:
        index = -1 - iteration if reverse else iteration
        return [*(gathered(x, index, 0).like(TensorMeta(x.shape[1:], x.dtype)) for x in scanned), *captured]

    length = scanned[0].size(0)
    outputs, pieces = _repeated(out, carried, others, **attributes, count=length)
    for index, piece in pieces.items():
        stack = outputs[index]
        assert stack is not None
        stack = cut(stack, 0, -1, -LONGEST, -1) if reverse else stack
        sizes = [_outer_size(size, [*carried, *scanned, *captured]) for size in piece.shape]
        if not is_static(piece.shape) and not (isinstance(length, int) and length) and None not in sizes:
            # After zero iterations, a runtime reports 0 for the sizes that it has not seen.
            stack = reshaped(stack, [length, *sizes])
        outputs[index] = stack
    return outputs
