"""The kernel that widens a block of the right operand into scratch memory, for the ordinary tiles."""

from oarlock.kernels.cpu.codegen.arguments import WORD
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.library.matmul.tiling import multiply_row_block, read_tiling
from oarlock.kernels.cpu.library.narrow_matmul.layout import PANEL
from oarlock.kernels.cpu.library.narrow_matmul.panels import Encoding, Panel, Task

MOST_BLOCK_DEPTH = 512
_ROW_BLOCK = 48


def write_tiled(encoding: Encoding, tile_columns: int, target: Target) -> Module:
    """`tile_columns` is a multiple or a divisor of `PANEL`."""
    function = Function(module := Module(), "kernel", 7)
    task = Task(function, target)
    tiling, at = read_tiling(task.words), task.at
    depths, sources, targets = (task.scratch + each * MOST_BLOCK_DEPTH * WORD for each in range(3))
    block, piece = task.scratch + 3 * MOST_BLOCK_DEPTH * WORD, min(PANEL, tile_columns)
    for table, count, step in (
        (depths, at.block_depth, 4),
        (sources, _ROW_BLOCK, at.left_step),
        (targets, _ROW_BLOCK, at.result_step),
    ):
        with function.loop(0, count) as index:
            function.store(table + index * WORD, index * step)

    with (
        function.loop(task.first_column, task.end_column, at.block_width) as first,
        function.loop(0, at.depth, at.block_depth) as start,
    ):
        width, length = (
            (task.end_column - first).at_most(at.block_width),
            (at.depth - start).at_most(at.block_depth),
        )
        with function.loop(0, width, PANEL) as column:
            within = column % tile_columns
            corner = block + ((column - within) * length + within - start * tile_columns) * 4

            def put(depth: Register, number: int, weights: Register) -> None:
                for lane in range(0, PANEL, piece):
                    place = (
                        corner + lane * 4 * length + depth * (tile_columns * 4) + number * tile_columns * 4
                    )
                    function.store(place, weights.shuffle(range(lane, lane + piece)))

            Panel(encoding, task, first + column).widen(start, start + length, put)
        with function.loop(task.first_row, task.end_row, _ROW_BLOCK) as top:
            count = (task.end_row - top).at_most(_ROW_BLOCK)
            left = [task.left + top * at.left_step + start * 4, sources, depths]
            result = [task.result + top * at.result_step + first * 4, targets]
            multiply_row_block(tiling, left, block, result, [count, width, length, start])
            with function.when((start + length).equals(at.depth)):
                task.run_epilogue(top, top + count, first, first + width)
    function.finish()
    return module
