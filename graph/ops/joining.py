"""Joining tensors along an axis, and splitting them again."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from oarlock.graph.builder import append_op, apply, full, shape_of, size_of
from oarlock.graph.definition import OpDefinition, Slot, define_op, refuse_sparse, share_lod, size_slot
from oarlock.graph.dtypes import ALL
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided, new_view
from oarlock.graph.kinds import Level, Sequences, WholeOp
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import PromotingOp
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape, Size, format_shape, normalize_axis, same_shape, same_size, unknown_size


class _AlongAxis(OpDefinition):
    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str | None:
        return None if isinstance(attributes["axis"], int) else "its axis is known only at run time"


def _joined_shape(parts: Sequence[TensorMeta], axis: Size) -> Shape:
    if not parts:
        raise ValueError("there must be at least one tensor to join")
    shapes = ", ".join(format_shape(part.shape) for part in parts)
    rank = parts[0].rank
    if rank == 0 or any(part.rank != rank for part in parts):
        raise ValueError(
            f"the tensors must have the same rank, and at least 1, but their shapes are {shapes}"
        )
    if not isinstance(axis, int):
        return tuple(unknown_size() for _ in range(rank))
    axis = normalize_axis(axis, rank)
    joined: list[Size] = []
    for index, sizes in enumerate(zip(*(part.shape for part in parts), strict=True)):
        best_known = next((size for size in sizes if isinstance(size, int)), sizes[0])
        if index != axis and not all(same_size(size, best_known) for size in sizes):
            raise ValueError(f"sizes may differ only on axis {axis}, but on axis {index} they do: {shapes}")
        joined.append(sum(sizes) if index == axis else best_known)
    return tuple(joined)


def _windows(whole: Strided, parts: Sequence[Strided], axis: int) -> list[Strided]:
    windows = []
    start: Size = 0
    for part in parts:
        windows.append(whole.sliced(axis % whole.rank, start, part.shape[axis]))
        start += part.shape[axis]
    return windows


def _joined_level(levels: Sequence[Level]) -> Level:
    def renumbered(numbers: Sequence[Variable], counted: Sequence[Variable]) -> Variable:
        """Offsets each tensor of `numbers` by the total length of the `counted` tensors before it."""
        firsts = itertools.accumulate(size_of(each, 0) for each in counted[:-1])
        later = (each + first for each, first in zip(numbers[1:], firsts, strict=True))
        return apply("concat", [numbers[0], *later], axis=0)

    lengths, starts, owners, longest = zip(*levels, strict=True)
    return Level(
        apply("concat", lengths, axis=0),
        renumbered(starts, owners),
        renumbered(owners, lengths),
        functools.reduce(functools.partial(apply, "maximum"), longest),
    )


@define_op
class Concat(_AlongAxis, PromotingOp):
    """On axis 0 the inputs' sequences follow each other. On another, the result has the first LoD."""

    name = "concat"
    inputs = (Slot("X", many=True), size_slot("axis", "AxisTensor"))
    accepts = ALL
    infers_kinds = True

    def infer_meta(self, parts: list[TensorMeta], *, axis: Size) -> TensorMeta:
        out = TensorMeta(_joined_shape(parts, axis), self.common_dtype(*parts))
        refuse_sparse(*parts)
        first = next((part for part in parts if part.lod_level), None)
        if first is None:
            return out
        if not isinstance(axis, int):
            raise ValueError("the axis decides the result's LoD, so it must be known as the program is built")
        if axis % out.rank:
            return share_lod(out, first)
        if any(part.lod_level != first.lod_level for part in parts):
            raise ValueError(
                "on axis 0 every tensor must have the same lod_level, or the result's LoD would not cover "
                f"its rows, but they have {[part.lod_level for part in parts]}; to_dense(x) drops a LoD"
            )
        return replace(out, lod_level=first.lod_level)

    def take_apart(self, whole: WholeOp, parts: list[Any], *, axis: Any) -> Any:
        (joined,) = whole.dense(parts)
        if not whole.outputs[0].lod_level or axis % joined.ndim:
            return joined
        return Sequences(
            joined, tuple(map(_joined_level, zip(*(each.levels for each in parts), strict=True)))
        )

    def infer_contents(self, parts: list[TensorMeta], *, axis: Size) -> Sequence[Size] | None:
        if any(part.contents is None for part in parts):
            return None
        return [size for part in parts for size in part.contents or ()]

    def lower(self, loops: Loops, out: TensorMeta, parts: list[Strided], *, axis: int) -> Strided:
        target, order = new_view(out), out.memory_order
        pieces = zip(parts, _windows(target, parts, axis), strict=True)
        loops.assemble(
            target.buffer, [(part.take_axes(order), window.take_axes(order)) for part, window in pieces]
        )
        return target

    def shares_layout_with(self, slot: str) -> bool:
        return True

    def gradient(self, grad: Variable, out: Variable, parts: list[Variable], *, axis: Any) -> Any:
        return append_op("split_like", [grad, parts], {"axis": axis}).outputs


@define_op
class SplitLike(_AlongAxis):
    """Splits `X` into the shapes of `Like`."""

    name = "split_like"
    inputs = (Slot("X"), Slot("Like", "metadata", many=True), size_slot("axis", "AxisTensor"))
    outputs = (Slot("Out", many=True),)

    def infer_meta(self, x: TensorMeta, parts: list[TensorMeta], *, axis: Size) -> list[TensorMeta]:
        if not same_shape(x.shape, _joined_shape(parts, axis)):
            raise ValueError(f"the parts do not add up to {format_shape(x.shape)}")
        return [TensorMeta(part.shape, x.dtype) for part in parts]

    def lower(self, loops: Loops, out: Any, x: Strided, parts: list[Strided], *, axis: int) -> list[Strided]:
        return _windows(x, parts, axis)

    def gradient(
        self, grads: list[Any], outs: list[Variable], x: Variable, parts: list[Variable], *, axis: Any
    ) -> Any:
        return apply("concat", zeros_for_missing(grads, outs), axis=axis), [None] * len(parts)


def zeros_for_missing(gradients: Sequence[Variable | None], outputs: Sequence[Variable]) -> list[Variable]:
    return [
        full(shape_of(output), 0, output.dtype) if gradient is None else gradient
        for gradient, output in zip(gradients, outputs, strict=True)
    ]
