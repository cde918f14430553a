"""The convolution's kernel. A task has some of the output's row blocks, and some of its channels."""

from oarlock.graph.dtypes import INT64
from oarlock.kernels.cpu.codegen.builder import Function, Module, Variable
from oarlock.kernels.cpu.codegen.target import CACHE_LINE
from oarlock.kernels.cpu.library.winograd.blocks import (
    FLOAT,
    Block,
    even_step,
    filter_offset,
    first_row,
    has_short_numbers,
    image_is_short,
    read_arguments,
    write_shared_functions,
)
from oarlock.kernels.cpu.library.winograd.choice import ROW_BLOCK
from oarlock.kernels.cpu.library.winograd.transforms import Squares, transform
from oarlock.kernels.cpu.runtime.tasks import divided_up


def write_forward() -> Module:
    _write_task(function := Function(module := Module(), "kernel", 11))
    _write_row_blocks(Function(module, "row_blocks", 8))
    write_shared_functions(function)
    return module


def _write_task(function: Function) -> None:
    """Goes about a block of tiles at a time, so that the epilogue finds the results in a cache."""
    arguments, bases, first_row_block, end_row_block, first_output, end_output, scratch, *_, partials = (
        function.parameters
    )
    given = read_arguments(arguments, bases)
    at, is_direct = given.at, Variable(given.at.is_direct > 0)
    with function.when(image_is_short(given, first_row_block, end_row_block)):
        filter_end = given.other + at.inputs * at.outputs * (9 * FLOAT)
        is_direct.value |= has_short_numbers(given.other, filter_end)
    across = divided_up(at.columns, function.load(given.fast)).at_least(1)
    down = divided_up(at.rows.at_most(ROW_BLOCK), function.load(given.fast)).at_least(1)
    step = even_step(end_row_block - first_row_block, (at.block_tiles / (across * down)).at_least(1))
    with function.loop(first_row_block, end_row_block, step) as row_block:
        row_blocks = [row_block, (row_block + step).at_most(end_row_block)]
        outputs = [first_output, end_output]
        work = [scratch, *row_blocks, *outputs]
        needs_direct = Variable(is_direct.value)
        with function.when(~is_direct.value):
            failed = function.call("row_blocks", [arguments, bases, given.fast, *work], INT64)
            needs_direct.value = failed > 0
        with function.when(needs_direct.value):
            function.call("row_blocks", [arguments, bases, given.direct, *work], INT64)
        with function.when(at.epilogue > 0):
            pixels = [first_row(at, each) * at.columns for each in row_blocks]
            function.call(at.epilogue, [at.epilogue_arguments, bases, *pixels, *outputs, partials], INT64)
    function.finish()


def _write_row_blocks(function: Function) -> None:
    """Convolves with one algorithm. It returns 1, and may stop, if a result may not be finite."""
    arguments, bases, algorithm, scratch, *row_blocks, first_output, end_output = function.parameters
    given = read_arguments(arguments, bases)
    at, panel, block = given.at, given.tiling.columns, Block(given, algorithm, scratch, row_blocks)
    tables = block.tables(rows=(block.tiles, at.chunk * FLOAT), depths=(at.chunk, FLOAT))
    filter_bytes = at.group * (9 * FLOAT)
    share = divided_up(at.chunk * filter_bytes, block.points * CACHE_LINE) * CACHE_LINE
    with function.loop(block.first_tile, block.end_tile, block.tiles) as first:
        count = (block.end_tile - first).at_most(block.tiles)
        block.load(first, count, [function.word(0), at.inputs], given.result, scratch + at.discarded)
        with function.loop(first_output, end_output, panel) as output:
            width = (end_output - output).at_most(panel)
            with function.loop(0, divided_up(at.inputs, at.chunk)) as chunk:
                channel = chunk * at.chunk
                depth = (at.inputs - channel).at_most(at.chunk)
                with function.loop(0, width, at.piece) as piece:
                    source = given.other + filter_offset(at, channel, output + piece)
                    filters = Squares(block.weights, source, filter_bytes)
                    panels = Squares(tables.panels, piece * FLOAT, panel * FLOAT)
                    transform(block.algorithm.other, filters, panels, depth, at.piece * FLOAT)
                is_last = channel + depth >= at.inputs
                following = is_last.select(0, channel + depth), is_last.select(output + panel, output)
                ahead = given.other + filter_offset(at, *following)
                with function.loop(0, block.points) as point:
                    # Each point prefetches its share of the filters that are transformed next.
                    with (
                        function.loop(0, width, at.group) as group,
                        function.loop(point * share, (point + 1) * share, CACHE_LINE) as line,
                    ):
                        function.prefetch(ahead + group * at.inputs * (9 * FLOAT) + line)
                    block.multiply(chunk, point, tables, count, depth, adds=chunk)
            with function.loop(0, count) as number:
                products = Squares(tables.products, number * panel * FLOAT)
                pixels = Squares(block.output_table(number), output * FLOAT, panel * FLOAT)
                with function.when(transform(block.algorithm.result, products, pixels, 1, width * FLOAT) > 0):
                    function.finish(1)
    function.finish()
