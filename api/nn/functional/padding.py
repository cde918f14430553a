"""Padding, with Paddle's ways to list the amounts."""

from typing import Any

from oarlock.arguments import Shape, Tensor, as_sequence, as_size, as_variable
from oarlock.graph.program import Variable
from oarlock.nn.functional.formats import as_batch, pixel_axes
from oarlock.tensor.arranging import pad_axes

__all__ = ["pad", "zeropad2d"]


def pad(
    x: Tensor,
    pad: Shape,
    mode: str = "constant",
    value: float = 0.0,
    data_format: str | None = None,
    pad_from_left_axis: bool = True,
    name: str | None = None,
) -> Variable:
    """`pad` holds a before and an after for some axes, starting with the last: (left, right, top, bottom).

    With as many pairs as there are axes beside the batch and the channels, those are the axes. With a pair
    for every axis, they start with the first if `pad_from_left_axis`.
    """
    x = as_variable(x)
    entries = list(pad) if isinstance(pad, Variable) else as_sequence(pad)
    amounts: list[Any] = [as_size(each, "each amount of padding") for each in entries]
    count, is_odd = divmod(len(amounts), 2)
    if is_odd or count > x.ndim:
        raise ValueError(
            f"pad must hold two amounts for each padded axis of {x!r}, but it holds {len(amounts)}"
        )
    if count == x.ndim - 2 and 1 <= count <= 3:
        axes = pixel_axes(x, data_format and data_format.upper())[::-1]
    else:
        axes = range(count) if count == x.ndim and pad_from_left_axis else range(x.ndim)[::-1][:count]
    given = dict(zip(axes, zip(amounts[::2], amounts[1::2], strict=True), strict=True))
    return pad_axes(x, [given.get(axis, (0, 0)) for axis in range(x.ndim)], mode, value)


def pad_pixels(
    x: Tensor, dimensions: int, padding: Shape, mode: str, value: float, data_format: str
) -> Variable:
    """Pads all axes but the batch and the channels. One number stands for every side."""
    amounts = list(padding) if isinstance(padding, Variable) and padding.ndim else as_sequence(padding)
    if len(amounts) not in (1, 2 * dimensions):
        raise ValueError(f"padding must be 1 or {2 * dimensions} integers, but it is {padding!r}")
    return pad(as_batch(x, dimensions), amounts * (2 * dimensions // len(amounts)), mode, value, data_format)


def zeropad2d(x: Tensor, padding: Shape, data_format: str = "NCHW", name: str | None = None) -> Variable:
    """`padding` is (left, right, top, bottom)."""
    return pad_pixels(x, 2, padding, "constant", 0, data_format)
