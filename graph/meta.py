"""What is known about a tensor without its data, and the key that selects a kernel."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from oarlock.graph.dtypes import INDICES, DType
from oarlock.graph.layouts import ANY_LAYOUT, AxisOrder, layout_name
from oarlock.graph.places import Place
from oarlock.graph.sizes import Shape, Size, format_shape, product, unknown_size

# Integer tensors of up to this many elements may be shapes or bounds, so their contents are tracked.
MOST_TRACKED_ELEMENTS = 16


@dataclass(frozen=True, slots=True)
class TensorMeta:
    """`contents` holds the flattened elements of a small integer tensor that follows from sizes alone.

    `shape` is the logical shape. The planner fills in `place` and `axis_order`, which lists the axes from the
    outermost in memory to the innermost and is None for row-major.

    A LoD tensor has a `lod_level`, and its first size is never a number. SelectedRows is `is_sparse`, and
    has the shape of the dense tensor that it stands for. The planner decomposes both into dense tensors, so
    no kernel sees one.
    """

    shape: Shape
    dtype: DType
    contents: tuple[Size, ...] | None = None
    place: Place | None = None
    axis_order: AxisOrder | None = None
    lod_level: int = 0
    is_sparse: bool = False

    @property
    def kind(self) -> Literal["dense", "lod", "selected_rows"]:
        return "selected_rows" if self.is_sparse else "lod" if self.lod_level else "dense"

    @property
    def is_dense(self) -> bool:
        return not (self.lod_level or self.is_sparse)

    @property
    def layout(self) -> str:
        return layout_name(self.axis_order, len(self.shape))

    @property
    def memory_order(self) -> AxisOrder:
        """Like `axis_order`, but with row-major spelled out."""
        return self.axis_order or tuple(range(self.rank))

    @property
    def memory_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axis_order) if self.axis_order else self.shape

    def lies_alike(self, first: AxisOrder | None, second: AxisOrder | None) -> bool:
        """Whether the two orders give the same bytes, because they differ only in axes of size 1."""
        axes = range(self.rank)
        kept = [[axis for axis in order or axes if self.shape[axis] != 1] for order in (first, second)]
        return kept[0] == kept[1]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def is_tiny(self) -> bool:
        size = self.size
        return isinstance(size, int) and size <= MOST_TRACKED_ELEMENTS

    @property
    def can_hold_sizes(self) -> bool:
        return self.dtype in INDICES and self.rank <= 1 and self.is_tiny

    @property
    def has_known_elements(self) -> bool:
        return any(isinstance(each, int) for each in self.contents or ())

    def on(self, place: Place) -> "TensorMeta":
        """The same meta on `place`. Planning calls this for every value, and `replace` is 3 times slower."""
        return TensorMeta(
            self.shape, self.dtype, self.contents, place, self.axis_order, self.lod_level, self.is_sparse
        )

    def with_contents(self) -> "TensorMeta":
        """The same meta, with new symbols for the elements of a small integer tensor if they are unknown."""
        is_unknown = self.can_hold_sizes and self.contents is None
        return replace(self, contents=self.unknown_contents("?")) if is_unknown else self

    @property
    def number(self) -> Size | None:
        """Its element, if it has only one and that is among its `contents`."""
        return self.contents[0] if self.contents is not None and len(self.contents) == 1 else None

    def unknown_contents(self, name: str) -> tuple[Size, ...]:
        """A new symbol for each element."""
        size = self.size
        if not isinstance(size, int):
            raise ValueError(
                f"a tensor of sizes needs a known length, but its shape is {format_shape(self.shape)}"
            )
        return tuple(unknown_size(name if size == 1 else f"{name}[{index}]") for index in range(size))

    def __str__(self) -> str:
        kind = " SelectedRows" if self.is_sparse else f" LoD {self.lod_level}" if self.lod_level else ""
        return f"{self.dtype.name}{format_shape(self.shape)}{kind}"


class KernelKey(NamedTuple):
    """With an op's name, this selects a kernel. It also describes a tensor, to compare it with a kernel."""

    backend: str
    layout: str
    dtype: DType

    def __str__(self) -> str:
        layout = "" if self.layout == ANY_LAYOUT else f" {self.layout}"
        return f"{self.backend}{layout} {self.dtype.name}"
