"""Branches and loops. A block arrives as a function from a list of arrays to a list of arrays."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from oarlock.graph.dtypes import BOOL
from oarlock.graph.layouts import NCHW
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.pool import POOL
from oarlock.kernels.registry import register_kernel

RunBlock: TypeAlias = Callable[[list[Array]], list[Array]]
# A loop's body is also told the number of its iteration, or of its slice.
RunBody: TypeAlias = Callable[[list[Array], int], list[Array]]


@register_kernel("cond", dtypes=[BOOL])
def cond(
    context: DeviceContext,
    out: Any,
    predicate: Array,
    inputs: list[Array],
    *,
    true_block: RunBlock,
    false_block: RunBlock,
) -> list[Array]:
    return (true_block if predicate.item() else false_block)(inputs)


@register_kernel("switch", dtypes=[BOOL])
def switch(
    context: DeviceContext, out: Any, index: Array, inputs: list[Array], **branches: RunBlock
) -> list[Array]:
    return branches.get(f"branch_{index.item()}", branches[f"branch_{len(branches) - 1}"])(inputs)


def _stacked(out: TensorMeta, pieces: Sequence[Array]) -> Array:
    assert out.place is not None
    xp, shapes = POOL.get(out.place).xp, {piece.shape for piece in pieces}
    if len(shapes) == 1:
        return xp.stack(pieces)
    if not pieces:
        return xp.zeros([size if isinstance(size, int) else 0 for size in (0, *out.shape[1:])], out.dtype)
    result = xp.zeros((len(pieces), *map(max, zip(*shapes, strict=True))), out.dtype)
    for number, piece in enumerate(pieces):
        result[(number, *map(slice, piece.shape))] = piece
    return result


def _outputs(out: list[TensorMeta], carried: list[Array], steps: list[list[Array]]) -> list[Array]:
    stacked = enumerate(out[len(carried) :])
    return [*carried, *(_stacked(meta, [step[index] for step in steps]) for index, meta in stacked)]


@register_kernel("while", dtypes=[BOOL], layout=NCHW)
def while_(
    context: DeviceContext,
    out: list[TensorMeta],
    condition: Array,
    carried: list[Array],
    captured: list[Array],
    *,
    body: RunBody,
    **_: Any,
) -> list[Array]:
    end, steps, numbers = 1 + len(carried), [], itertools.count()
    while condition.item():
        results = body(carried + captured, next(numbers))
        condition, carried = results[0], results[1:end]
        if len(results) > end:
            steps.append(results[end:])
    return _outputs(out, carried, steps)


@register_kernel("scan", dtypes=[BOOL], layout=NCHW)
def scan(
    context: DeviceContext,
    out: list[TensorMeta],
    carried: list[Array],
    scanned: list[Array],
    captured: list[Array],
    *,
    body: RunBody,
    reverse: bool,
    **_: Any,
) -> list[Array]:
    count, direction, steps = len(carried), -1 if reverse else 1, []
    for number in range(len(scanned[0]))[::direction]:
        results = body(carried + [each[number, ...] for each in scanned] + captured, number)
        carried = results[:count]
        steps.append(results[count:])
    return _outputs(out, carried, steps[::direction])
