"""Typed calls of built-in kernels: the work that a back end supplies whole instead of as generated loops.

A call states what is computed and says nothing of how. A lowering builds one, asks the back end whether it
`supports` it, and otherwise falls back to a simpler call or to loops. Sizes in a call may be symbolic.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from oarlock.graph.dtypes import FLOAT32, HALVES, INT64, DType
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.ir.windows import WindowGeometry
from oarlock.graph.sizes import Shape, Size, product


def default_accumulator(operands: DType) -> DType:
    """16-bit floats are summed in float32, and every other dtype in itself."""
    return FLOAT32 if operands in HALVES else operands


@dataclass(eq=False, kw_only=True)
class Call(ABC):
    """A kernel that reads strided operands and writes `result` in row-major order.

    Each operand has its own dtype. Products are summed in `accumulator`, or in something wider, and the sums
    are converted to the dtype of `result`.
    """

    # The names of the fields that hold operands. An optional one may hold None.
    operand_fields: ClassVar[tuple[str, ...]]
    # What plans and profiles call an algorithm that rounds otherwise than the textbook's.
    algorithm: ClassVar[str] = ""

    result: Buffer
    accumulator: DType

    @property
    def operands(self) -> list[Strided]:
        return [view for name in self.operand_fields if (view := getattr(self, name)) is not None]

    def map_operands(self, change: Callable[[Strided], Strided]) -> Self:
        """The same call with `change(operand)` in place of each operand."""
        changed: dict[str, Any] = {
            name: change(view) for name in self.operand_fields if (view := getattr(self, name)) is not None
        }
        return replace(self, **changed)

    @property
    def writes_whole_result(self) -> bool:
        """Whether it assigns every element of `result`, so that nothing else writes that buffer."""
        return True

    @abstractmethod
    def multiply_adds(self) -> Size:
        """How many multiply-adds the textbook algorithm makes."""


@dataclass(eq=False, kw_only=True)
class Matmul(Call):
    """[*batch, rows, depth] times [*batch, depth, columns] gives [*batch, rows, columns].

    In `left` the rows are `row_axes` axes, and all the axes after those are the depth. A view of an image's
    windows is such an operand, so a convolution can be a matmul that copies no window.
    """

    operand_fields = ("left", "right", "right_zero")

    left: Strided
    right: Strided
    # A contiguous int32 vector with a number for each column, which is subtracted from all of that column.
    # Each number is one that the dtype of `right` can hold.
    right_zero: Strided | None = None
    row_axes: int = 1
    # If set, the buffer of `right` is the result of a `Pack` that serves the whole batch, and its strides are
    # 0.
    is_packed: bool = False
    # A view of `result` to write instead of all of it. It has the batch and row axes of `left`, and then
    # the columns, which are adjacent in memory.
    target: Strided | None = None
    # Whether to add to `target`. Its elements may then overlap, except along the first row axis.
    adds: bool = False

    @property
    def writes_whole_result(self) -> bool:
        return self.target is None

    def multiply_adds(self) -> Size:
        return product(self.left.shape) * self.right.shape[-1]


def example_matmul(dtype: DType) -> Matmul:
    """A plain matmul of that dtype, with which to ask a back end whether it multiplies such operands."""
    accumulator, matrix = default_accumulator(dtype), Buffer((64, 64), dtype).whole()
    return Matmul(result=Buffer((64, 64), accumulator), accumulator=accumulator, left=matrix, right=matrix)


@dataclass(eq=False, kw_only=True)
class Pack(Call):
    """Copies a [depth, columns] matrix into the back end's own layout for the right operand of a `Matmul`.

    `accumulator` is that of the matmul, and `result` has as many elements as `packed_size` asks for.
    """

    operand_fields = ("matrix",)

    matrix: Strided
    # That of the matmul's left operand, if it is not the matrix's.
    left_dtype: DType | None = None

    def multiply_adds(self) -> Size:
        return 0


@dataclass(eq=False, kw_only=True)
class PackNarrow(Pack):
    """A `Pack` for the values, the scales or the zero points of a `NarrowMatmul`.

    If the bytes of `matrix` each hold several integers, `fields` has the axis of those and their bits.
    """

    fields: tuple[int, int] | None = None


@dataclass(eq=False, kw_only=True)
class NarrowMatmul(Call):
    """[rows, depth] times a [depth, columns] matrix that is stored in a `Narrow` form.

    `values` is the result of a `PackNarrow`, and may have more depth than is used. So are `scales` and
    `zeros` if the blocks run along the depth, and otherwise they are contiguous [depth, blocks]. A
    `block_size` of 0 stands for a whole axis. `left` holds floats, or else 8-bit integers with a scale and a
    sum for each of the equal blocks of a row.
    """

    operand_fields = ("left", "left_scales", "left_sums", "values", "scales", "zeros")

    left: Strided
    left_scales: Strided | None = None
    left_sums: Strided | None = None
    values: Strided
    scales: Strided | None
    zeros: Strided | None
    bits: int
    is_signed: bool
    offset: int
    block_axis: int
    block_size: int
    stored_depth: Size

    def multiply_adds(self) -> Size:
        return product(self.left.shape) * self.result.shape[1]


class ConvDirection(Enum):
    """Which of a convolution's three tensors a `Conv` computes from the other two."""

    FORWARD = "the output, from the image and the filter"
    INPUT_GRAD = "the image's gradient, from the output's gradient and the filter"
    FILTER_GRAD = "the filter's gradient, from the image and the output's gradient"


@dataclass(eq=False, kw_only=True)
class Conv(Call):
    """A 2-D convolution or one of its gradients. `direction` says what `first` and `second` are.

    The image and the output are [N, H, W, C], and the filter is [O, height, width, C / groups]. The operands
    are contiguous. The pairs are (vertical, horizontal), and each padding applies to both sides.
    """

    operand_fields = ("first", "second")

    direction: ConvDirection
    first: Strided
    second: Strided
    strides: tuple[int, ...]
    paddings: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int

    def multiply_adds(self) -> Size:
        output, filter = {
            ConvDirection.FORWARD: (self.result.shape, self.second.shape),
            ConvDirection.INPUT_GRAD: (self.first.shape, self.second.shape),
            ConvDirection.FILTER_GRAD: (self.second.shape, self.result.shape),
        }[self.direction]
        return product((*output, *filter[1:]))


@dataclass(eq=False, kw_only=True)
class WinogradCall(Call):
    """Work on a 3 x 3 convolution, with strides and dilations of 1, that may use Winograd's algorithm.

    The operands are contiguous. Images are [N, H, W, C], and the kernel adds the padding. A filter is
    [O / group, C, 3, 3, group]. The result is direct convolution's to within 1e-5 of its largest element. It
    has the same NaNs and infinities, and is as exact if all numbers are whole or have 16 significant bits.
    """

    algorithm = "Winograd"

    image: Strided
    geometry: WindowGeometry
    group: int

    @property
    @abstractmethod
    def channels(self) -> tuple[Size, Size]:
        """C and O."""

    def multiply_adds(self) -> Size:
        return product(
            (self.image.shape[0], *(side.output_size for side in self.geometry), 9, *self.channels)
        )


@dataclass(eq=False, kw_only=True)
class WinogradConv(WinogradCall):
    """The output. If the filter `is_flipped`, it is rotated by 180 degrees, as an input's gradient needs."""

    operand_fields = ("image", "filter")

    filter: Strided
    is_flipped: bool = False

    @property
    def channels(self) -> tuple[Size, Size]:
        return self.image.shape[3], self.result.shape[3]


@dataclass(eq=False, kw_only=True)
class WinogradFilterGrad(WinogradCall):
    """Filters along the result's first axis, whose sum is the gradient. `grad` is that of the output."""

    operand_fields = ("image", "grad")

    grad: Strided

    @property
    def channels(self) -> tuple[Size, Size]:
        return self.image.shape[3], self.grad.shape[3]


@dataclass(eq=False, kw_only=True)
class DepthwiseCall(Call):
    """Slides a window over each channel on its own. The channels of the [N, H, W, C] `image` are adjacent.

    The kernel adds the padding. If the call `is_transposed`, `image` is the gradient of the output that has
    this `geometry`, and the result is that of the input.
    """

    image: Strided
    geometry: WindowGeometry
    is_transposed: bool = False


@dataclass(eq=False, kw_only=True)
class DepthwiseConv(DepthwiseCall):
    """Convolves each channel with its own filter. `weights` is a contiguous [height, width, C].

    If there is a `zero`, that one number is subtracted from each element of the image before it is padded.
    """

    operand_fields = ("image", "weights", "zero")

    weights: Strided
    zero: Strided | None = None

    def multiply_adds(self) -> Size:
        output = self.image if self.is_transposed else self.result
        return product((*output.shape, *self.weights.shape[:2]))


@dataclass(eq=False, kw_only=True)
class DepthwiseFilterGrad(DepthwiseCall):
    """Partial sums, [parts, height, width, C], which add up to the gradient of a `DepthwiseConv`'s weights.

    Each part covers about as many pixels of `grad`, which is contiguous.
    """

    operand_fields = ("image", "grad")

    grad: Strided

    def multiply_adds(self) -> Size:
        return product((*self.grad.shape, *self.result.shape[1:3]))


@dataclass(eq=False, kw_only=True)
class MaxPool(DepthwiseCall):
    """The maximum of each window, in which NaN wins.

    Given the contiguous `maxima`, it finds the *winners* instead: the int32 offset in each window of the
    first pixel that has its maximum, or the window's area if none has. Transposed, it takes such `winners`
    and a contiguous `image`, and adds each element of that to the pixel that won its window.
    """

    operand_fields = ("image", "maxima", "winners")

    maxima: Strided | None = None
    winners: Strided | None = None

    def multiply_adds(self) -> Size:
        return 0


class WeightDropout(NamedTuple):
    """Attention's weights are multiplied by `scale`, or with probability `p` are 0.

    `is_kept` in `graph/ops/norms.py` decides by a weight's number, which is the sum of its indices times
    `strides`. There is a stride for each batch axis and for the queries, and that of the keys is 1.
    """

    p: float
    scale: float
    strides: Shape


@dataclass(eq=False, kw_only=True)
class Attention(Call):
    """`dropout(softmax(where(visible, query @ key^T * scale / divisor + mask, fill))) @ value`.

    All operands but `seed`, the 0-d key of the dropout, have the same batch axes. `query`, `key` and `value`
    end in [length, head size]. The masks end in [queries, keys], and their keys are adjacent in memory. If it
    `is_causal`, the keys after number i are not visible to query i either. With `zeroes_nan`, weights that
    are NaN count as 0.
    """

    operand_fields: ClassVar[tuple[str, ...]] = ("query", "key", "value", "mask", "visible", "seed")

    query: Strided
    key: Strided
    value: Strided
    mask: Strided | None = None
    visible: Strided | None = None
    seed: Strided | None = None
    scale: float = 1.0
    divisor: float = 1.0
    fill: float = -math.inf
    is_causal: bool = False
    zeroes_nan: bool = False
    dropout: WeightDropout | None = None

    def score_count(self) -> Size:
        return product(self.query.shape[:-1]) * self.key.shape[-2]

    def multiply_adds(self) -> Size:
        return self.score_count() * (self.query.shape[-1] + self.value.shape[-1])


@dataclass(eq=False, kw_only=True)
class AttentionGrad(Attention):
    """The gradients of `query`, `key` and `value`, given `grad`, that of the attention's result.

    It computes the weights again. `zeroes_nan` affects only the gradient of `value`.
    """

    operand_fields = (*Attention.operand_fields, "grad")

    grad: Strided
    # Three views that together cover `result`. Each has its operand's shape, and rows of adjacent elements.
    targets: tuple[Strided, ...]

    def multiply_adds(self) -> Size:
        return self.score_count() * (3 * self.query.shape[-1] + 2 * self.value.shape[-1])


@dataclass(eq=False, kw_only=True)
class OrderedCall(Call):
    """A call that depends on the order of the elements, and so has no form as plain loops.

    Its operands are contiguous. Where it compares, NaN is larger than any number and the two zeros are equal.
    """

    accumulator: DType = INT64

    def multiply_adds(self) -> Size:
        return 0


@dataclass(eq=False, kw_only=True)
class Argsort(OrderedCall):
    """For each row of a matrix, the int64 positions of the elements that a stable sort puts from `start` on.

    The result may be narrower than the rest of the row, as it is for the top k.
    """

    operand_fields = ("rows",)

    rows: Strided
    descending: bool = False
    start: Size = 0


class ScanKind(Enum):
    """What a `Scan` gives for each element."""

    SUM = "the sum so far"
    PRODUCT = "the product so far"
    LOG_SUM_EXP = "the logarithm of the sum of the exponentials so far"
    LINEAR = "the element, plus its factor times the result before"
    ARGMAX = "the last position so far of a NaN, or else of the largest element"
    ARGMIN = "the last position so far of a NaN, or else of the smallest element"

    @property
    def finds_positions(self) -> bool:
        return self in (ScanKind.ARGMAX, ScanKind.ARGMIN)


@dataclass(eq=False, kw_only=True)
class Scan(OrderedCall):
    """Runs along the middle axis of [batch, length, columns], from its end if `reverse`.

    Only a linear scan has `factors`. Only a sum can be `exclusive`, which leaves the element itself out.
    """

    operand_fields = ("elements", "factors")

    kind: ScanKind
    elements: Strided
    factors: Strided | None = None
    reverse: bool = False
    exclusive: bool = False


@dataclass(eq=False, kw_only=True)
class SearchSorted(OrderedCall):
    """For each of the [rows, count] `values`, how many elements of its ascending row of `sequences` are less.

    With `right`, equal elements count too.
    """

    operand_fields = ("sequences", "values")

    sequences: Strided
    values: Strided
    right: bool = False


@dataclass(eq=False, kw_only=True)
class FindTrue(OrderedCall):
    """The positions of a boolean vector's true elements: as many as `result` holds, and then zeros."""

    operand_fields = ("mask",)

    mask: Strided


class Capabilities(Protocol):
    """What a lowering may ask of the back end. The answers need no device.

    They are the same on any host, except that the CPU's for narrow operands follow from its instructions.
    """

    # An image with up to this many channels is not copied to channels-last for a convolution, because the
    # back end's kernels read it faster where it is.
    most_channels_read_in_place: int = 0
    # Whether its loops have the reduction "sum_of_squares", which multiplies in float64.
    sums_squares: bool = False

    def reads_in_place(self, channels: Size) -> bool:
        """Whether making an image of so many channels channels-last copies nothing."""
        return isinstance(channels, int) and channels <= self.most_channels_read_in_place

    def supports(self, call: Call) -> bool:
        """Whether it can run the call, with these dtypes and strides, at any value of the symbolic sizes."""

    def most_depth_as_int16(self) -> int:
        """Up to this depth, a convolution of bytes is faster if its image is widened to int16."""
        return 0

    def depth_multiple(self, left: DType) -> int:
        """What a `Matmul` with a left operand of this dtype needs its depth to be a multiple of."""
        return 1

    def row_alignment(self, dtype: DType) -> int:
        """A large `Matmul` is far faster if its matrices' rows in memory are a multiple of this long."""
        return 1

    def packed_size(self, call: Matmul | PackNarrow) -> Size | None:
        """How many elements a `Pack` of the right operand needs, or None if the back end packs nothing."""
        return None
