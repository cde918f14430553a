"""Choosing a matmul's blocks and tasks for the sizes at hand."""

import math
from collections.abc import Sequence

from oarlock.graph.ir.calls import Matmul, Pack
from oarlock.graph.ir.views import Strided
from oarlock.kernels.compiler import Binding
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import CACHE_LINE, Target
from oarlock.kernels.cpu.library.matmul.blocks import (
    BLOCK_BYTES,
    MOST_KEPT_BYTES,
    MOST_PACKED_ROW_BLOCK_BYTES,
    MOST_ROW_BLOCK,
    Settings,
    write_blocks,
)
from oarlock.kernels.cpu.library.matmul.tiles import UNROLLED, Tile
from oarlock.kernels.cpu.library.matmul.tiling import Tiling
from oarlock.kernels.cpu.runtime.tasks import Task, ceiling, cut, task_count

# At this depth a tile's rows take under half of a 32 KiB cache.
_DEPTH_BYTES = 2048
# With a transposed left operand, from this many rows and columns on, shallower and wider blocks are faster.
# They pass over the result more often, so that must be small enough to stay in a cache.
_LARGE_SIDE, _SHALLOW_BYTES, _CACHED_RESULT_BYTES = 256, 768, 2 * 2**20
# Packing into the first-level cache is cheaper. That pays if a task's rows, which are read again for each
# such narrow block, are few.
_NARROW_BLOCK_BYTES, _FEW_ROWS_BYTES = 16 * 1024, 64 * 1024
# The results of one row block are still in that cache when the epilogue reads them.
_ROW_BLOCK_BYTES = 16 * 1024
# About what a tile's results cost to move to another core, in steps of depth. They move once for each block
# of depth, and the processor's prefetcher drags their neighbours along.
_STEPS_FOR_SHARING = 256
# How much later than the others the slowest thread finishes, as a share of one task.
_UNEVENNESS = 0.03


def _block_depth(depth: int, tile: Tile, most_bytes: int = _DEPTH_BYTES) -> int:
    """The depth of each of the fewest equal blocks whose rows have at most `most_bytes`."""
    blocks = max(1, ceiling(depth * tile.dtype.itemsize, most_bytes))
    return max(1, ceiling(depth, blocks * UNROLLED)) * UNROLLED


class PackKernel:
    """The `BuiltInKernel` for `Pack`. It writes the panels that a matmul otherwise packs in every run."""

    def __init__(self, call: Pack, target: Target) -> None:
        self._call = call
        self._tiling = Tiling(target, call.matrix.dtype, call.matrix.shape[-1])
        self._blocks = compile_once("blocks", target, write_blocks)

    def tasks(
        self, binding: Binding, threads: int, epilogue: tuple[int, int], column_multiple: int
    ) -> list[Task]:
        matrix, tile = self._call.matrix, self._tiling.tile
        depth, columns = binding.size.of(matrix.shape)
        words = [*binding.locate(matrix.buffer, matrix.offset), *binding.locate(self._call.result)]
        words += [self._tiling.words.pack, depth, _block_depth(depth, tile), self._tiling.padded(columns)]
        words += [tile.dtype.itemsize, *byte_steps(matrix, binding)]
        ranges = cut(columns, task_count(depth * columns, threads), tile.columns)
        return [Task(self._blocks.address("packing_only"), words, (0, 0, *some)) for some in ranges]


def byte_steps(view: Strided, binding: Binding) -> list[int]:
    return [stride * view.dtype.itemsize for stride in binding.size.of(view.strides)]


def listed_axes(sizes: Sequence[int], *steps: Sequence[int]) -> list[int]:
    """The axes as argument words, as `Settings` describes them. Contiguous neighbours are merged."""
    merged: list[list[int]] = []
    for size, *own in reversed(list(zip(sizes, *steps, strict=True))):
        if merged and own == [step * merged[-1][0] for step in merged[-1][1:]]:
            merged[-1][0] *= size
        elif size != 1:
            merged.append([size, *own])
    merged = merged or [[1, *[0] * len(steps)]]
    return [len(merged), *(word for axis in merged for word in axis)]


class MatmulKernel:
    """The `BuiltInKernel` for `Matmul`."""

    def __init__(self, call: Matmul, target: Target) -> None:
        self._call = call
        self._tiling = Tiling(target, call.right.dtype, call.right.shape[-1])
        self._tile = self._tiling.tile
        self._blocks = compile_once("blocks", target, write_blocks)

    def tasks(
        self, binding: Binding, threads: int, epilogue: tuple[int, int], column_multiple: int
    ) -> list[Task]:
        call, tile, size = self._call, self._tile, binding.size
        left, right = call.left, call.right
        first_row, first_depth = right.rank - 2, right.rank - 2 + call.row_axes
        shape, (depth, columns) = size.of(left.shape), size.of(right.shape[-2:])
        batch, row_sizes = shape[:first_row], shape[first_row:first_depth]
        members, rows = math.prod(batch), math.prod(row_sizes)
        if not members * rows * columns:
            return []
        whole = call.result.whole()
        result = call.target or whole.reshaped((*left.shape[:first_depth], right.shape[-1]))
        assert result is not None
        left_steps, right_steps, result_steps = (byte_steps(each, binding) for each in (left, right, result))
        if call.is_packed:
            right_steps = [0] * right.rank
        axes = listed_axes(batch, *(steps[:first_row] for steps in (left_steps, right_steps, result_steps)))
        axes += (left_rows := listed_axes(row_sizes, left_steps[first_row:first_depth]))
        axes += (left_depth := listed_axes(shape[first_depth:], left_steps[first_depth:]))
        axes += listed_axes(row_sizes, result_steps[first_row:first_depth])
        addresses = [
            word for each in (left, right, result) for word in binding.locate(each.buffer, each.offset)
        ]

        itemsize = tile.dtype.itemsize
        is_transposed = left_rows[0] == 1 and left_rows[2] == itemsize != left_depth[2]
        is_middling = min(rows, columns) >= _LARGE_SIDE and rows * columns * itemsize <= _CACHED_RESULT_BYTES
        is_shallow = is_transposed and is_middling and not call.is_packed
        block_depth = _block_depth(depth, tile, _SHALLOW_BYTES if is_shallow else _DEPTH_BYTES)
        granule = math.lcm(tile.columns, column_multiple)
        # Overlapping targets are kept apart by the outermost axis of the rows alone.
        adds = call.adds
        parts = self._grid(members, rows, depth, columns, threads, only_rows=adds)
        row_multiple = rows // row_sizes[0] if adds else tile.rows if rows > 16 * tile.rows * parts[1] else 2
        row_ranges, column_ranges = cut(rows, parts[1], row_multiple), cut(columns, parts[2], granule)
        most_rows, most_columns = (
            max(end - start for start, end in each) for each in (row_ranges, column_ranges)
        )
        block_width = self._block_width(most_rows * depth, block_depth, most_columns, granule)
        row_tiles = ceiling(row_ranges[0][1], tile.rows)
        packs_left = is_transposed and block_width >= 3 * tile.columns
        packed_rows_bytes = (
            ceiling(most_rows * itemsize, MOST_PACKED_ROW_BLOCK_BYTES) * MOST_PACKED_ROW_BLOCK_BYTES
        )
        fits = packed_rows_bytes * block_depth <= MOST_KEPT_BYTES
        # A right operand that is packed already is prefetched in the other order.
        keeps_left = packs_left and fits and most_columns > block_width and not call.is_packed
        row_block = min(max(_ROW_BLOCK_BYTES // (block_width * itemsize * 24), 1) * 24, MOST_ROW_BLOCK)
        settings = Settings(
            first_member=0,
            end_member=members,
            rows=rows,
            depth=depth,
            itemsize=itemsize,
            block_depth=block_depth,
            block_width=block_width,
            row_block=MOST_PACKED_ROW_BLOCK_BYTES // itemsize if packs_left else row_block,
            packed_width=self._tiling.padded(columns) if call.is_packed else 0,
            right_depth_step=right_steps[-2],
            right_column_step=right_steps[-1],
            packs_left=int(packs_left),
            keeps_left=int(keeps_left),
            adds=int(adds),
            prefetch_stride=min(ceiling(UNROLLED * tile.columns * itemsize, row_tiles), CACHE_LINE)
            * call.is_packed,
            epilogue=epilogue[0],
            epilogue_arguments=epilogue[1],
        )
        tasks = []
        for first, end in cut(members, parts[0]):
            own = settings._replace(first_member=first, end_member=end)
            words = [*addresses, *self._tiling.words, *own, *axes]
            bounds = ((*some_rows, *some) for some_rows in row_ranges for some in column_ranges)
            tasks += [Task(self._blocks.address(), words, each) for each in bounds]
        return tasks

    def _block_width(self, left_elements: int, block_depth: int, columns: int, granule: int) -> int:
        """The width of equal column blocks for a task that reads `left_elements` of the left operand."""
        itemsize = self._tile.dtype.itemsize
        granule_bytes, granules = block_depth * granule * itemsize, ceiling(columns, granule)
        if self._call.is_packed:
            most_bytes = BLOCK_BYTES // 2
        elif left_elements * itemsize <= _FEW_ROWS_BYTES and 2 * granule_bytes <= _NARROW_BLOCK_BYTES:
            most_bytes = _NARROW_BLOCK_BYTES
        else:
            most_bytes = BLOCK_BYTES
        return ceiling(granules, ceiling(granules, max(1, most_bytes // granule_bytes))) * granule

    def _grid(
        self, members: int, rows: int, depth: int, columns: int, threads: int, only_rows: bool
    ) -> tuple[int, int, int]:
        """Into how many parts to cut the batch, the rows and the columns, for the least estimated time."""
        tile = self._tile
        row_tiles, panels = ceiling(rows, tile.rows), ceiling(columns, tile.columns)
        cycles = members * row_tiles * panels * (depth + 8) * tile.rows * tile.vectors / 2
        most = task_count(cycles, threads)
        if only_rows:
            return 1, min(most, threads), 1

        is_ragged = columns * tile.dtype.itemsize % CACHE_LINE
        sharing = min(_STEPS_FOR_SHARING / (_block_depth(depth, tile) + 8), 1)

        def cost(parts: tuple[int, int, int]) -> float:
            # A task packs or fetches its own panels, each at the price of some tiles, and reads its own rows.
            own = (ceiling(row_tiles, parts[1]) + (0.5 if self._call.is_packed else 2)) * (
                ceiling(panels, parts[2]) + 0.3
            )
            # Tasks side by side share a cache line in every row, and the next kernel is mostly cut by rows.
            own *= 1 + (parts[2] > 1) * sharing * (2 if is_ragged else 1) * parts[2] / panels
            count = math.prod(parts)
            # Smaller tasks even out the differences between the threads' speeds.
            return ceiling(members, parts[0]) * own * (ceiling(count, threads) + _UNEVENNESS)

        counts = {min(most, threads) * factor for factor in (1, 2, 4, 8, 16, 32)}
        grids = (
            (member_parts, row_parts, count // member_parts // row_parts)
            for count in sorted(counts)
            if count <= most
            for member_parts in {math.gcd(count, members), min(count, members)}
            for row_parts in range(1, count // member_parts + 1)
            if count // member_parts % row_parts == 0
        )
        return min(grids, key=cost)
