"""Finds the prepacking that only moves the elements of one input, and so can be undone."""

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.executor.compiler.loops import Loop, NodeCall
from oarlock.graph.dtypes import HALVES
from oarlock.graph.ir.calls import Pack
from oarlock.graph.ir.views import Buffer
from oarlock.graph.sizes import SizeValues, is_static
from oarlock.kernels.compiler import Access
from oarlock.kernels.context import HostArray

_NO_SIZES = SizeValues({})


class Permutation(NamedTuple):
    """The `PackedLayout` of a copy that reorders or reverses axes. The strides count elements."""

    shape: tuple[int, ...]
    source_strides: tuple[int, ...]
    target_strides: tuple[int, ...]

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    def unpack(self, packed: HostArray, into: HostArray) -> None:
        self._view(into, self.source_strides)[...] = self._view(packed, self.target_strides)

    def _view(self, array: HostArray, strides: tuple[int, ...]) -> HostArray:
        steps = [stride * array.itemsize for stride in strides]
        first = sum((1 - size) * step for size, step in zip(self.shape, steps, strict=True) if step < 0)
        return np.ndarray(self.shape, array.dtype, array, first, steps)


# Items of work in running order, each of which moves all that the one before has made.
Moves = dict[Loop | NodeCall, Pack | Permutation]


def moves_from_inputs(
    work: Sequence[Loop | NodeCall], results: Iterable[Buffer], inputs: Container[Buffer]
) -> dict[Buffer, Moves]:
    """For each of the `results` that holds every element of one input once, the work that makes it."""
    chains: dict[Buffer, Moves] = {}
    for item in work:
        if (move := _as_move(item)) is not None:
            (source,) = item.reads
            if source in inputs or source in chains:
                chains[item.result] = {**chains.get(source, {}), item: move}
    return {buffer: chains[buffer] for buffer in results if buffer in chains}


def _as_move(item: Loop | NodeCall) -> Pack | Permutation | None:
    if isinstance(item, NodeCall):
        if not isinstance(item.call, Pack) or 0 in (matrix := item.call.matrix).shape:
            return None
        return item.call if matrix.is_whole or matrix.take_axes([1, 0]).is_whole else None
    # A 16-bit float may pass through float32, which does not keep every bit of a NaN.
    is_exact = item.formula.kind == "load" and item.result.dtype not in HALVES
    if not (is_exact and item.is_sole_writer and is_static(list(item.sizes))):
        return None
    shape, sides = _NO_SIZES.of(item.shape), (item.formula.detail, item.target)
    if not all(_covers_buffer(each, shape) for each in sides):
        return None
    return Permutation(shape, *(_NO_SIZES.of(each.strides) for each in sides))


def _covers_buffer(access: Access, shape: tuple[int, ...]) -> bool:
    """Whether a loop of that shape meets each element of the buffer exactly once."""
    if access.buffer is None or len(access.strides) != len(shape) or not is_static(access.buffer.shape):
        return False
    covered = 1
    for step, size in sorted(zip(map(abs, _NO_SIZES.of(access.strides)), shape, strict=True)):
        if step != covered:
            return False
        covered *= size
    return 0 < covered == math.prod(_NO_SIZES.of(access.buffer.shape))
