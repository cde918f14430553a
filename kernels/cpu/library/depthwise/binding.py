"""Chooses the shape of a depthwise kernel's blocks, and lists its arguments."""

import functools

from oarlock.graph.ir.calls import DepthwiseCall, DepthwiseConv, DepthwiseFilterGrad, MaxPool
from oarlock.graph.ir.windows import WindowAxis
from oarlock.graph.sizes import Size, floor_divide, product
from oarlock.kernels.cpu.codegen.arguments import Address, Argument, address_of, byte_steps
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.library import limits
from oarlock.kernels.cpu.library.depthwise.blocks import FREE_SCRATCH, Form, Kind, Settings, Term
from oarlock.kernels.cpu.library.depthwise.kernels import write_filter_gradient, write_image
from oarlock.kernels.cpu.runtime.tasks import SCRATCH_BYTES, Launch, ceiling, launch_by_rows

# The filter's gradient takes so many bytes of each pixel at a time. Its sums then stay in cache.
_GROUP_BYTES = 1024


def _block_pixels(columns: Size, multiple: int) -> int:
    """The fewest pixels that cut a row into as few blocks as the most would."""
    most = max(1, limits.MOST_DEPTHWISE_PIXELS // multiple)
    if not isinstance(columns, int):
        return most * multiple
    units = max(1, -(-columns // multiple))
    return -(-units // -(-units // most)) * multiple


def _segment_width(kernel_width: int) -> int:
    """The code grows with it, so a long row of the filter is cut into equal segments."""
    return max(each for each in range(1, limits.MOST_DEPTHWISE_SEGMENT + 1) if kernel_width % each == 0)


def _meetings(side: WindowAxis, pixels: int, width: int, is_transposed: bool) -> list[tuple[int, int, int]]:
    """(column, pixel, weight) for each product, where the column is counted from the block's first."""
    pairs = [(pixel, weight) for pixel in range(pixels) for weight in range(width)]
    if not is_transposed:
        return [(pixel * side.stride + weight * side.dilation, pixel, weight) for pixel, weight in pairs]
    phase = side.before % side.stride if isinstance(side.before, int) else 0
    scaled = ((pixel + phase - weight * side.dilation, pixel, weight) for pixel, weight in pairs)
    return [(each // side.stride, pixel, weight) for each, pixel, weight in scaled if each % side.stride == 0]


def _kind(call: DepthwiseCall) -> Kind:
    if not isinstance(call, MaxPool):
        return "products"
    return "shares" if call.winners else "winners" if call.maxima else "maxima"


class DepthwiseKernel:
    """The `BuiltInKernel` for each `DepthwiseCall`."""

    def __init__(self, call: DepthwiseCall, target: Target) -> None:
        self._call, dtype, across = call, call.accumulator, call.geometry[1]
        is_transposed = call.is_transposed
        self._zero = call.zero if isinstance(call, DepthwiseConv) else None
        self._shape = call.grad.shape if isinstance(call, DepthwiseFilterGrad) else call.result.shape
        channels, kernel_width = self._shape[3], across.kernel_size
        assert isinstance(channels, int) and isinstance(kernel_width, int)
        lanes = min(target.vector_bytes // dtype.itemsize, 1 << channels.bit_length() - 1)
        pixels = _block_pixels(self._shape[2], across.stride if is_transposed else 1)
        width = kernel_width if is_transposed and across.stride > 1 else _segment_width(kernel_width)
        meetings = sorted(_meetings(across, pixels, width, is_transposed))
        self._columns = sorted({column for column, _, _ in meetings})
        terms = tuple(Term(self._columns.index(column), *others) for column, *others in meetings)
        advance = pixels // across.stride if is_transposed else pixels * across.stride
        self._form = form = Form(
            _kind(call),
            dtype,
            lanes,
            call.image.dtype,
            self._zero is not None,
            is_transposed,
            pixels,
            advance,
            terms,
        )
        write = write_filter_gradient if isinstance(call, DepthwiseFilterGrad) else write_image
        self._code = compile_once((write.__name__, form), target, functools.partial(write, form))

    def _walk_arguments(self) -> list[Argument]:
        image, form, (down, across) = self._call.image, self._form, self._call.geometry
        steps, segment_advance = byte_steps(image), form.segment_width * across.dilation
        settings = Settings[Argument](
            height=image.shape[1],
            width=image.shape[2],
            image_step=steps[0],
            row_step=steps[1],
            pixel_step=steps[2],
            rows=self._shape[1],
            columns=self._shape[2],
            channels=self._shape[3],
            blocks_in_row=ceiling(self._shape[2], form.pixels),
            kernel_height=down.kernel_size,
            stride_down=down.stride,
            dilation_down=down.dilation,
            top=down.before,
            segments_in_row=floor_divide(across.kernel_size, form.segment_width),
            origin=floor_divide(across.before, across.stride) if form.is_transposed else -across.before,
            segment_advance=-segment_advance if form.is_transposed else segment_advance,
        )
        columns = self._columns + [0] * (form.table_length - len(self._columns))
        views = [image, self._zero] if self._zero else [image]
        return [*map(address_of, views), *settings, *columns, *(each * steps[2] for each in columns)]

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        call, form, (batch, rows, columns, channels) = self._call, self._form, self._shape
        blocks = batch * rows * ceiling(columns, form.pixels)
        area = product(side.kernel_size for side in call.geometry)
        cycles = floor_divide(batch * rows * columns * ceiling(channels, form.lanes) * (area + 8), 2)
        if not isinstance(call, DepthwiseFilterGrad):
            other = call.weights if isinstance(call, DepthwiseConv) else call.operands[-1]
            words: list[Argument] = [address_of(other), Address(call.result), *epilogue]
            return launch_by_rows(self._code.address(), words + self._walk_arguments(), blocks, cycles)
        assert isinstance(area, int)
        group_bytes = min(_GROUP_BYTES, (SCRATCH_BYTES - FREE_SCRATCH) // area)
        group_channels = group_bytes // form.vector_bytes * form.lanes
        parts, groups = call.result.shape[0], ceiling(channels, group_channels)
        words = [address_of(call.grad), Address(call.result), blocks, parts, groups, group_channels, area]
        return launch_by_rows(self._code.address(), words + self._walk_arguments(), parts * groups, cycles)
