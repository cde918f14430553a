"""Depthwise convolution of a channels-last image, vectorised along the channels.

The rows that a window covers are first copied into a ring in the thread's scratch memory, with their padding
written out and the channels rounded up to whole vectors. The sums then need no bounds checks. An image
of 8-bit integers or bfloat16 is widened to float32 by that copy.
"""

from typing import Generic, NamedTuple

from oarlock.graph.dtypes import BFLOAT16, INT16, INT32, INT64, DType
from oarlock.graph.ir.calls import DepthwiseConv
from oarlock.graph.sizes import floor_divide, product
from oarlock.kernels.cpu.codegen.arguments import Argument, Word, Words, address_of, byte_steps
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.library.limits import DEPTHWISE_PIXELS
from oarlock.kernels.cpu.runtime.tasks import SCRATCH_BYTES, Launch, ceiling, launch_by_rows

# A ring this small is still in the second-level cache beside the image and the result.
_RING_BYTES = 96 * 1024


class _Settings(NamedTuple, Generic[Word]):
    """Steps are in bytes. A strip is as many columns of the result as one ring serves."""

    height: Word
    width: Word
    channels: Word
    image_step: Word
    row_step: Word
    pixel_step: Word
    rows: Word
    columns: Word
    kernel_height: Word
    kernel_width: Word
    stride_down: Word
    stride_across: Word
    dilation_down: Word
    dilation_across: Word
    top: Word
    left: Word
    strip: Word
    epilogue: Word
    epilogue_arguments: Word


class DepthwiseKernel:
    """The `BuiltInKernel` for `DepthwiseConv`."""

    def __init__(self, call: DepthwiseConv, target: Target) -> None:
        self._call, dtype = call, call.result.dtype
        self._lanes = lanes = target.vector_bytes // dtype.itemsize
        form = (dtype, lanes, call.image.dtype, call.zero is not None)
        self._code = compile_once(("depthwise", *form), target, lambda: _write_depthwise(*form))

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        image, weights, (down, across) = self._call.image, self._call.weights, self._call.geometry
        batch, rows, columns, channels = self._call.result.shape
        kernel_size, vectors = weights.shape[:2], ceiling(channels, self._lanes)
        column_bytes, span = down.span * vectors * self._lanes * weights.dtype.itemsize, across.span
        assert isinstance(column_bytes, int) and isinstance(span, int)
        groups = max(1, (_RING_BYTES // column_bytes - span) // (across.stride * DEPTHWISE_PIXELS))
        assert (groups * DEPTHWISE_PIXELS * across.stride + span) * column_bytes <= SCRATCH_BYTES
        sliding = (
            *kernel_size,
            down.stride,
            across.stride,
            down.dilation,
            across.dilation,
            down.before,
            across.before,
        )
        settings: _Settings[Argument] = _Settings._make(
            [
                *image.shape[1:],
                *byte_steps(image)[:3],
                rows,
                columns,
                *sliding,
                groups * DEPTHWISE_PIXELS,
                *epilogue,
            ]
        )
        words = [*(address_of(each) for each in (image, weights, self._call.result.whole())), *settings]
        words += [address_of(self._call.zero)] if self._call.zero else []
        cycles = floor_divide(batch * rows * columns * vectors * (product(kernel_size) + 8), 2)
        # Each task fills a ring of its own, which is not worth it for a few rows.
        return launch_by_rows(
            self._code.address(), words, batch * rows, cycles, [floor_divide(batch * rows, 16)]
        )


def _write_depthwise(dtype: DType, lanes: int, image_dtype: DType, has_zero: bool) -> Module:
    module = Module()
    function = Function(module, "kernel", 7)
    given, bases, first_row, end_row, _, _, ring = function.parameters
    words, vector_bytes = Words(given), lanes * dtype.itemsize
    image, weights, result = (words.location(bases) for _ in range(3))
    at = _Settings(*words.take(len(_Settings._fields)))
    channel_bytes = at.channels * dtype.itemsize
    cell_bytes = (channel_bytes + (vector_bytes - 1)) & -vector_bytes
    slots, span = (
        (at.kernel_height - 1) * at.dilation_down + 1,
        (at.kernel_width - 1) * at.dilation_across + 1,
    )
    zeros = function.constant(0, dtype, lanes)
    zero = function.load(words.location(bases), image_dtype).astype(dtype) if has_zero else None

    def read(pixel: Register, offset: Register, mask: Register | None = None) -> Register:
        """`offset` is the vector's in its cell of the ring."""
        address = pixel + offset.shift_zeros_in((dtype.itemsize // image_dtype.itemsize).bit_length() - 1)
        if image_dtype == BFLOAT16:
            return (function.load(address, INT16, lanes, mask).astype(INT32) << 16).view(dtype)
        elements = function.load(address, image_dtype, lanes, mask).astype(dtype)
        return elements if zero is None else elements - zero

    def copy_row(
        source: Register, is_inside: Register, slot: Register, first: Register, count: Register
    ) -> None:
        with function.loop(0, count) as index:
            column, cell = first + index, slot + index * cell_bytes
            for is_pixel in function.either(is_inside & (column >= 0) & (column < at.width)):
                whole = channel_bytes & -vector_bytes if is_pixel else cell_bytes
                pixel = source + column * at.pixel_step
                with function.loop(0, whole, vector_bytes) as offset:
                    function.store(cell + offset, read(pixel, offset) if is_pixel else zeros)
                with function.when(whole < cell_bytes):
                    mask = function.first_lanes(at.channels & (lanes - 1), lanes)
                    function.store(cell + whole, read(pixel, whole, mask))

    def sum_pixels(
        top_slot: Register, slot_bytes: Register, corner: Register, target: Register, count: Register
    ) -> None:
        pixel_step = at.stride_across * cell_bytes
        with function.loop(0, cell_bytes, vector_bytes) as offset:
            rest = (channel_bytes - offset) / dtype.itemsize
            mask, sums = function.first_lanes(rest, lanes), [Variable(zeros) for _ in range(DEPTHWISE_PIXELS)]
            slot, weight = Variable(top_slot), Variable(weights + offset)
            with function.loop(0, at.kernel_height):
                source = Variable(corner + slot.value * slot_bytes + offset)
                with function.loop(0, at.kernel_width):
                    factor = function.load(weight.value, dtype, lanes, mask)
                    for index, total in enumerate(sums):
                        total.value = function.load(source.value + pixel_step * index, dtype, lanes).fma(
                            factor, total.value
                        )
                    weight.value += channel_bytes
                    source.value += at.dilation_across * cell_bytes
                following = slot.value + at.dilation_down
                slot.value = (following >= slots).select(following - slots, following)
            for is_whole in function.either((rest >= lanes) & (count >= DEPTHWISE_PIXELS)):
                for index, total in enumerate(sums):
                    if is_whole:
                        function.store(target + offset + channel_bytes * index, total.value)
                    else:
                        function.store(spill + index * vector_bytes, total.value)
                if not is_whole:
                    with function.loop(0, count.at_most(DEPTHWISE_PIXELS)) as pixel:
                        spilled = function.load(spill + pixel * vector_bytes, dtype, lanes)
                        for is_full in function.either(rest >= lanes):
                            function.store(
                                target + offset + pixel * channel_bytes, spilled, None if is_full else mask
                            )

    spill = function.stack_memory(DEPTHWISE_PIXELS * vector_bytes)
    with function.loop(0, at.columns, at.strip) as first_column:
        count = (at.columns - first_column).at_most(at.strip)
        cells = (
            (count + (DEPTHWISE_PIXELS - 1)) / DEPTHWISE_PIXELS * DEPTHWISE_PIXELS - 1
        ) * at.stride_across + span
        slot_bytes = cells * cell_bytes
        # Rows are numbered from the top of the padding. Those before `filled` are in the ring.
        filled = Variable(function.word(0))
        with function.loop(first_row, end_row) as number:
            member, row = number / at.rows, number % at.rows
            top = row * at.stride_down
            with function.loop(row.equals(0).select(0, filled.value).at_least(top), top + slots) as padded:
                source = padded - at.top
                is_inside = (source >= 0) & (source < at.height)
                origin = image + member * at.image_step + source * at.row_step
                copy_row(
                    origin,
                    is_inside,
                    ring + padded % slots * slot_bytes,
                    first_column * at.stride_across - at.left,
                    cells,
                )
            filled.value = top + slots
            first = number * at.columns + first_column
            with function.loop(0, count, DEPTHWISE_PIXELS) as column:
                corner, target = (
                    ring + column * at.stride_across * cell_bytes,
                    result + (first + column) * channel_bytes,
                )
                sum_pixels(top % slots, slot_bytes, corner, target, count - column)
            with function.when(at.epilogue > 0):
                function.call(
                    at.epilogue,
                    [at.epilogue_arguments, bases, first, first + count, function.word(0), at.channels],
                    INT64,
                )
    function.finish()
    return module
