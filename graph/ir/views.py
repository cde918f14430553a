"""Buffers, and strided views of them: the tensors that an op reads and returns when it is lowered."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from oarlock.graph.dtypes import DType
from oarlock.graph.layouts import inverse
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import Shape, Size, product


@dataclass(eq=False)
class Buffer:
    """The elements that one computation yields, in row-major order. It gets no memory if it is fused away."""

    shape: Shape
    dtype: DType

    def whole(self) -> "Strided":
        return Strided(self, self.shape, row_major_strides(self.shape))


def new_view(meta: TensorMeta) -> "Strided":
    """A tensor in a buffer of its own, laid out as `meta` says."""
    return in_logical_order(Buffer(meta.memory_shape, meta.dtype).whole(), meta)


def in_logical_order(view: "Strided", meta: TensorMeta) -> "Strided":
    """Undoes `take_axes(meta.memory_order)`."""
    return view.take_axes(inverse(meta.axis_order)) if meta.axis_order else view


def row_major_strides(shape: Shape) -> Shape:
    strides: list[Size] = []
    step: Size = 1
    for size in reversed(shape):
        strides.append(step)
        step = step * size
    return tuple(reversed(strides))


@dataclass(frozen=True)
class Strided:
    """A tensor whose element [i, j, ...] is number `offset + i * strides[0] + ...` of `buffer`."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return all(
            size == 1 or stride == expected
            for size, stride, expected in zip(
                self.shape, self.strides, row_major_strides(self.shape), strict=True
            )
        )

    def is_contiguous_in(self, order: Sequence[int]) -> bool:
        """Whether it has as many axes as `order`, and its elements are adjacent when walked in that order."""
        return self.rank == len(order) and self.take_axes(order).is_contiguous

    @property
    def is_whole(self) -> bool:
        return self.offset == 0 and self.is_contiguous and product(self.shape) == product(self.buffer.shape)

    def as_if_copied(self) -> "Strided":
        """A placeholder for a contiguous copy, to ask a back end about a call before the copy is made."""
        return Buffer(self.shape, self.dtype).whole()

    def broadcast_to(self, shape: Shape) -> "Strided":
        """Stretches only sizes that are the number 1. The shape rule has guarded that the others match."""
        kept = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return Strided(self.buffer, shape, (*[0] * (len(shape) - self.rank), *kept), self.offset)

    def take_axes(self, axes: Sequence[int | None]) -> "Strided":
        """The listed axes in that order, with None for a new axis of size 1. The rest stay at index 0."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None else self.strides[axis] for axis in axes)
        return Strided(self.buffer, shape, strides, self.offset)

    def sliced(self, axis: int, start: Size, length: Size, step: Size = 1) -> "Strided":
        return Strided(
            self.buffer,
            (*self.shape[:axis], length, *self.shape[axis + 1 :]),
            (*self.strides[:axis], self.strides[axis] * step, *self.strides[axis + 1 :]),
            self.offset + start * self.strides[axis],
        )

    def split_axis(self, axis: int, outer: Size, inner: Size) -> "Strided":
        """Splits `axis`, whose size is `outer * inner`, into two axes."""
        return Strided(
            self.buffer,
            (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]),
            (*self.strides[:axis], self.strides[axis] * inner, *self.strides[axis:]),
            self.offset,
        )

    def reshaped(self, shape: Shape) -> "Strided | None":
        """The same elements in a new shape, or None if no strides can describe that."""
        if self.is_contiguous:
            return replace(self, shape=shape, strides=row_major_strides(shape))
        # Axes that follow each other in memory form a run, and the new axes must tile the runs.
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1 and runs and runs[-1][1] == size * stride:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size != 1:
                runs.append((size, stride))
        strides: list[Size] = []
        covered: Size = 1
        for size in reversed(shape):
            strides.append(runs[-1][1] * covered if runs else 0)
            covered = covered * size
            if runs and covered == runs[-1][0]:
                runs.pop()
                covered = 1
        return None if runs or covered != 1 else replace(self, shape=shape, strides=tuple(reversed(strides)))
