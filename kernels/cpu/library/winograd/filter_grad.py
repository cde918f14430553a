"""The kernel for the filter's gradient, whose matmuls sum over the tiles.

A task has some of the partial sums, some input channels and some output channels. Each block of tiles is
transformed back on its own and added to the result, which needs a quarter of the memory and rounds less.
"""

from oarlock.graph.dtypes import INT64
from oarlock.kernels.cpu.codegen.builder import Function, Module, Variable
from oarlock.kernels.cpu.library.winograd.blocks import (
    FLOAT,
    Block,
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


def write_filter_grad() -> Module:
    _write_task(function := Function(module := Module(), "kernel", 9))
    _write_sum(Function(module, "sum", 11))
    write_shared_functions(function)
    return module


def _write_task(function: Function) -> None:
    """The grid's rows are pieces of the input channels."""
    arguments, bases, first_piece, end_piece, first_output, end_output, scratch, *parts = function.parameters
    given = read_arguments(arguments, bases)
    at = given.at
    end_channel = (end_piece * at.piece).at_most(at.inputs)
    with function.loop(*parts) as part:
        row_blocks = [at.batch * divided_up(at.rows, ROW_BLOCK) * (part + end) / at.parts for end in (0, 1)]
        result = given.result + part * at.inputs * at.outputs * (9 * FLOAT)
        is_direct = Variable(at.is_direct > 0)
        with function.when(image_is_short(given, *row_blocks)):
            row_bytes = at.columns * at.outputs * FLOAT
            is_direct.value |= has_short_numbers(
                *(given.other + first_row(at, each) * row_bytes for each in row_blocks)
            )
        with function.loop(first_piece * at.piece, end_channel, at.block_channels) as channel:
            channels = [channel, (channel + at.block_channels).at_most(end_channel)]
            work = [scratch, result, *row_blocks, *channels, first_output, end_output]
            needs_direct = Variable(is_direct.value)
            with function.when(~is_direct.value):
                needs_direct.value = function.call("sum", [arguments, bases, given.fast, *work], INT64) > 0
            with function.when(needs_direct.value):
                function.call("sum", [arguments, bases, given.direct, *work], INT64)
    function.finish()


def _write_sum(function: Function) -> None:
    """Sums row blocks with one algorithm. It returns 1, and may stop, if a result may not be finite."""
    arguments, bases, algorithm, scratch, result, *ranges, first_output, end_output = function.parameters
    given, row_blocks, channels = read_arguments(arguments, bases), ranges[:2], ranges[2:]
    at, panel, block = given.at, given.tiling.columns, Block(given, algorithm, scratch, row_blocks)
    tables = block.tables(rows=(at.chunk, FLOAT), depths=(block.tiles, at.chunk * FLOAT))
    # An empty sum still has to write its zeros, so there is always one block.
    with function.loop(block.first_tile, block.end_tile.at_least(block.first_tile + 1), block.tiles) as first:
        count, adds = (block.end_tile - first).at_most(block.tiles), first - block.first_tile
        block.load(first, count, channels, given.other, scratch + at.zeros)
        with function.loop(first_output, end_output, panel) as output:
            width = (end_output - output).at_most(panel)
            with function.loop(0, count) as number:
                slopes = Squares(block.output_table(number), output * FLOAT, panel * FLOAT)
                panels = Squares(tables.panels, number * panel * FLOAT)
                transform(block.algorithm.other, slopes, panels, 1, width * FLOAT)
            with function.loop(0, divided_up(channels[1] - channels[0], at.chunk)) as chunk:
                channel = channels[0] + chunk * at.chunk
                rows = (channels[1] - channel).at_most(at.chunk)
                with function.loop(0, block.points) as point:
                    block.multiply(chunk, point, tables, rows, count, adds=0)
                with function.loop(0, width, at.piece) as piece:
                    products = Squares(tables.products, piece * FLOAT, panel * FLOAT)
                    target = result + filter_offset(at, channel, output + piece)
                    filters = Squares(block.weights, target, at.group * (9 * FLOAT))
                    failed = transform(
                        block.algorithm.result, products, filters, rows, at.piece * FLOAT, adds
                    )
                    with function.when(failed > 0):
                        function.finish(1)
    function.finish()
