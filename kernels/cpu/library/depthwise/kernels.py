"""The kernel that writes an image block by block, and the one for a filter's gradient."""

from oarlock.graph.dtypes import INT64
from oarlock.kernels.cpu.codegen.arguments import WORD, Words
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.target import CACHE_LINE
from oarlock.kernels.cpu.library.depthwise.blocks import FREE_SCRATCH, Block, Form, Walk
from oarlock.kernels.cpu.library.depthwise.combining import COMBINERS, by_entry

# The epilogue is called once this many pixels and bytes have gathered. They are then still in cache.
_EPILOGUE_PIXELS, _EPILOGUE_BYTES = 32, 16 * 1024
# With a longer stride, much of a row is never read.
_MOST_PREFETCHED_STRIDE = 2


def write_image(form: Form) -> Module:
    """A task's rows are blocks."""
    function = Function(module := Module(), "kernel", 11)
    given, bases, first_block, end_block, _, _, scratch, *_, partials = function.parameters
    words, size = Words(given), form.dtype.itemsize
    other, result = words.location(bases), words.location(bases)
    epilogue, epilogue_arguments = words.take(2)
    walk = Walk(form, words, bases, scratch)
    pixel_bytes, targets = walk.pixel_bytes, function.stack_memory(form.pixels * WORD)
    least_pixels = (function.word(_EPILOGUE_BYTES) / pixel_bytes).at_least(_EPILOGUE_PIXELS)
    # The pixels that the epilogue has yet to see.
    waiting, end = Variable(function.word(0)), Variable(function.word(0))

    def finish_pixels(is_due: Register) -> None:
        with function.when(is_due & (epilogue > 0)):
            bounds = [end.value - waiting.value, end.value, function.word(0), walk.at.channels]
            function.call(epilogue, [epilogue_arguments, bases, *bounds, partials], INT64)
            waiting.value = function.word(0)

    with walk.blocks(first_block, end_block) as block:
        for pixel in range(form.pixels):
            target = (block.length > pixel).select(
                result + (block.first + pixel) * pixel_bytes, walk.unwanted
            )
            function.store(targets + pixel * WORD, target)
        with walk.vectors(0, walk.at.channels) as (nominal, channel):
            _prefetch(form, walk, block, nominal, result)
            for pixel, total in enumerate(COMBINERS[form.kind](form, walk, block, channel, other)):
                function.store(function.load(targets + pixel * WORD) + channel * size, total.value)
        waiting.value, end.value = waiting.value + block.length, block.first + block.length
        finish_pixels(waiting.value >= least_pixels)
    finish_pixels(waiting.value > 0)
    function.finish()
    return module


def _prefetch(form: Form, walk: Walk, block: Block, channel: Register, blocked: Register) -> None:
    """A vector of each pixel at a time is no order that a processor foresees, so lines are asked for early.

    They are those of the block after next in the `blocked` tensor, and of the image's rows below this block.
    """
    at, size, image_size = walk.at, form.dtype.itemsize, form.image_dtype.itemsize
    streams = [(blocked + (block.first + 2 * form.pixels) * walk.pixel_bytes, form.pixels * size)]
    if (stride := -(-form.advance // form.pixels)) <= _MOST_PREFETCHED_STRIDE:
        corner = block.last_row + block.column * at.pixel_step
        streams += [(corner + at.row_step * (row + 1), form.advance * image_size) for row in range(stride)]
    for start, channel_bytes in streams:
        ahead = start + channel * channel_bytes
        for offset in range(0, channel_bytes * form.lanes, CACHE_LINE):
            channel.function.prefetch(ahead + offset)


def write_filter_gradient(form: Form) -> Module:
    """A task's rows are pairs of a part of the result and a group of channels.

    The group's sums gather in scratch memory, as [vectors, weights, lanes].
    """
    function = Function(module := Module(), "kernel", 7)
    given, bases, first_pair, end_pair, _, _, scratch = function.parameters
    words, size, width = Words(given), form.dtype.itemsize, form.segment_width
    grad, result = words.location(bases), words.location(bases)
    blocks, parts, groups, group_channels, area = words.take(5)
    walk = Walk(form, words, bases, scratch)
    pixel_bytes, zeros = walk.pixel_bytes, function.constant(0, form.dtype, form.lanes)

    def add_block(block: Block, first: Register, end: Register, is_whole: bool) -> None:
        """A pixel past the row's end must add nothing, even if the image is infinite there."""
        present = [block.length > pixel for pixel in range(form.pixels)]
        sources = [
            grad + (block.first + (pixel if is_whole else present[pixel].select(pixel, 0))) * pixel_bytes
            for pixel in range(form.pixels)
        ]
        with walk.vectors(first, end) as (nominal, channel):
            if is_whole:
                _prefetch(form, walk, block, nominal, grad)
            slopes = [function.load(each + channel * size, form.dtype, form.lanes) for each in sources]
            with walk.segments() as (number, table):
                sums = [zeros] * width
                for entry, terms in by_entry(form):
                    elements = walk.read(table, entry, channel)
                    for _, pixel, weight in terms:
                        total = elements.fma(slopes[pixel], sums[weight])
                        sums[weight] = total if is_whole else present[pixel].select(total, sums[weight])
                address = sums_of(nominal - first) + number * (width * form.vector_bytes)
                for weight, total in enumerate(sums):
                    own = address + weight * form.vector_bytes
                    function.store(own, function.load(own, form.dtype, form.lanes) + total)

    def sums_of(channel: Register) -> Register:
        return scratch + FREE_SCRATCH + channel * (area * size)

    with function.loop(first_pair, end_pair) as pair:
        part, first = pair / groups, pair % groups * group_channels
        end = (first + group_channels).at_most(walk.at.channels)
        with walk.vectors(first, end) as (nominal, _), function.loop(0, area) as weight:
            function.store(sums_of(nominal - first) + weight * form.vector_bytes, zeros)
        with walk.blocks(blocks * part / parts, blocks * (part + 1) / parts) as block:
            for is_whole in function.either(block.length.equals(form.pixels)):
                add_block(block, first, end, is_whole)
        with walk.vectors(first, end) as (nominal, channel), function.loop(0, area) as weight:
            total = function.load(
                sums_of(nominal - first) + weight * form.vector_bytes, form.dtype, form.lanes
            )
            function.store(result + (part * area + weight) * pixel_bytes + channel * size, total)
    function.finish()
    return module
