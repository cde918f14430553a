"""Paddle's ways to describe a batch of sequences, images or volumes, and the windows that slide over one."""

from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

from oarlock.arguments import Tensor, as_integers, as_sequence, as_size, as_variable
from oarlock.graph.builder import apply
from oarlock.graph.program import Variable

# One number for every axis, or one for each.
Extent: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
# Also a before and an after for each axis, a (before, after) for each of the input's axes, "SAME" or "VALID".
Padding: TypeAlias = Extent | Sequence[Sequence[SupportsIndex]] | str

# `dimensions` is the number of axes beside the batch and the channels.
FORMATS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
_BATCHES = {1: "sequences", 2: "images", 3: "volumes"}
_OR_MORE = {1: "", 2: " or two", 3: " or three"}


def is_channels_last(data_format: str, dimensions: int | None = None) -> bool:
    """Without `dimensions`, the format of any rank will do."""
    every = ("NC", *(each for pair in FORMATS.values() for each in pair))
    allowed = every if dimensions is None else FORMATS[dimensions]
    if data_format not in allowed:
        raise ValueError(f"data_format must be {' or '.join(map(repr, allowed))}, but it is {data_format!r}")
    return data_format[1] != "C"


def channel_axis(x: Variable, data_format: str) -> int:
    if x.ndim < 2:
        raise ValueError(f"the input needs axes for the batch and the channels, but it is {x!r}")
    return x.ndim - 1 if is_channels_last(data_format) else 1


def known_channels(x: Variable, data_format: str) -> int:
    channels = x.shape[channel_axis(x, data_format)]
    if channels == -1:
        raise ValueError(f"the parameters are sized by the channels, so they must be known, but got {x!r}")
    return channels


def pixel_axes(x: Variable, data_format: str | None) -> range:
    """The axes other than the batch and the channels, which come first unless a format says otherwise."""
    if x.ndim - 2 not in FORMATS:
        raise ValueError(f"a batch of sequences, images or volumes must have 3 to 5 axes, but it is {x!r}")
    is_last = data_format is not None and is_channels_last(data_format, x.ndim - 2)
    return range(1, x.ndim - 1) if is_last else range(2, x.ndim)


def as_batch(x: Tensor, dimensions: int) -> Variable:
    batch = as_variable(x)
    if batch.ndim != dimensions + 2:
        raise ValueError(
            f"a batch of {_BATCHES[dimensions]} must have {dimensions + 2} axes, but it is {batch!r}"
        )
    return batch


def one_for_each(value: Any, dimensions: int, what: str, kind: str = "integer") -> list[Any]:
    """A list, or the elements of a tensor. A lone entry stands for all."""
    entries = list(value) if isinstance(value, Variable) and value.ndim else as_sequence(value)
    if len(entries) not in (1, dimensions):
        raise ValueError(f"{what} must be one {kind}{_OR_MORE[dimensions]}, but it is {value!r}")
    return entries * (dimensions // len(entries))


def as_extent(value: Extent, dimensions: int, what: str) -> tuple[int, ...]:
    return tuple(one_for_each(as_integers(value, what), dimensions, what))


def as_sizes(value: Any, dimensions: int, what: str) -> list[Any]:
    """Like `as_extent`, but a size may be a tensor, which is made 0-d."""
    sizes = [as_size(each, what) for each in one_for_each(value, dimensions, what)]
    return [apply("reshape", each, shape=()) if isinstance(each, Variable) else each for each in sizes]


class Windows:
    """Puts the channels first, and makes a sequence an image of one row. No conversion moves data."""

    def __init__(self, dimensions: int, data_format: str) -> None:
        self.dimensions, self._is_last = dimensions, is_channels_last(data_format, dimensions)
        self._row_axis = 1 if self._is_last else 2
        self._axes = max(dimensions, 2)

    def as_images(self, x: Tensor) -> Variable:
        batch = as_batch(x, self.dimensions)
        images = apply("unsqueeze", batch, axes=(self._row_axis,)) if self.dimensions == 1 else batch
        perm = (0, self._axes + 1, *range(1, self._axes + 1))
        return apply("transpose", images, perm=perm) if self._is_last else images

    def restored(self, images: Variable) -> Variable:
        perm = (0, *range(2, self._axes + 2), 1)
        result = apply("transpose", images, perm=perm) if self._is_last else images
        return apply("squeeze", result, axes=(self._row_axis,)) if self.dimensions == 1 else result

    def pair(self, value: Extent, what: str, row: int = 1) -> tuple[int, ...]:
        return (row, *as_extent(value, self.dimensions, what))[-self._axes :]

    def paddings(self, padding: Padding) -> tuple[int, ...] | str:
        """(top, bottom, left, right), after (front, back) for a volume, or "SAME"."""
        if isinstance(padding, str):
            if padding.upper() not in ("SAME", "VALID"):
                raise ValueError(f"a padding by name must be 'SAME' or 'VALID', but it is {padding!r}")
            return "SAME" if padding.upper() == "SAME" else (0, 0) * self._axes
        entries, sides = (
            [as_integers(entry, "padding") for entry in as_sequence(padding)],
            2 * self.dimensions,
        )
        lengths = [len(entry) for entry in entries]
        if lengths == [2] * (self.dimensions + 2):
            channels, batch = entries.pop(-1 if self._is_last else 1), entries.pop(0)
            if any(batch + channels):
                raise ValueError(f"the batch and the channels cannot be padded, but padding is {padding!r}")
        elif lengths not in ([1], [1] * self.dimensions, [1] * sides):
            flat = "1 or 2" if self.dimensions == 1 else f"1, {self.dimensions} or {sides}"
            counts = f"{flat} integers, or {self.dimensions + 2}"
            raise ValueError(f"padding must be {counts} pairs of them, but it is {padding!r}")
        sizes = [size for entry in entries for size in entry]
        return (0, 0, *(size for size in sizes for _ in range(sides // len(sizes))))[-2 * self._axes :]
