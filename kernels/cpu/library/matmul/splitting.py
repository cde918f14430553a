"""The native code that chooses a matmul's kernel, its grid of tasks and its blocks at each bind."""

from typing import Generic, NamedTuple

from oarlock.graph.dtypes import FLOAT64, INT64
from oarlock.kernels.cpu.codegen.arguments import WORD, Word, load_fields, store_fields
from oarlock.kernels.cpu.codegen.builder import Function, Module, Operand, Register, Variable
from oarlock.kernels.cpu.codegen.target import CACHE_LINE
from oarlock.kernels.cpu.library.matmul.blocks import (
    BLOCK_BYTES,
    MOST_KEPT_BYTES,
    MOST_PACKED_ROW_BLOCK_BYTES,
    MOST_ROW_BLOCK,
    Settings,
    Stream,
)
from oarlock.kernels.cpu.library.matmul.tiles import UNROLLED
from oarlock.kernels.cpu.library.matmul.tiling import TilingWords
from oarlock.kernels.cpu.runtime.tasks import (
    Axis,
    Header,
    LaunchWords,
    divided_up,
    edge,
    greatest_common_divisor,
    longest_part,
    set_grid,
    task_count,
)

# With a transposed left operand, from this many rows and columns on, shallower and wider blocks are faster.
# They pass over the result more often, so that must be small enough to stay in a cache.
_LARGE_SIDE, SHALLOW_BYTES, _CACHED_RESULT_BYTES = 256, 768, 2 * 2**20
# Packing into the first-level cache is cheaper. That pays if a task's rows, which are read again for each
# such narrow block, are few.
_NARROW_BLOCK_BYTES, _FEW_ROWS_BYTES = 16 * 1024, 64 * 1024
# A block that is packed already shares the cache with the next, which is being prefetched.
_PACKED_BLOCK_BYTES = 160 * 1024
# The results of one row block are still in that cache when the epilogue reads them.
_ROW_BLOCK_BYTES = 16 * 1024
# About what a tile's results cost to move to another core, in steps of depth. They move once for each block
# of depth, and the processor's prefetcher drags their neighbours along.
_STEPS_FOR_SHARING = 256
# How much later than the others the slowest thread finishes, as a share of one task.
_UNEVENNESS = 0.03
# About how fast a core reads its second-level cache.
_BYTES_IN_A_CYCLE = 32
# The `Settings` follow three addresses of two words each, and the tiling.
_SETTINGS = (6 + len(TilingWords._fields)) * WORD


class Hints(NamedTuple, Generic[Word]):
    members: Word
    columns: Word
    tile_rows: Word
    tile_columns: Word
    tile_vectors: Word
    # Blocks and tasks begin on multiples of this many columns.
    granule: Word
    # The size of the outermost axis of the rows. Only that axis keeps overlapping targets apart.
    outer_rows: Word
    is_transposed: Word
    shallow_block_depth: Word
    # The bytes between two rows of the left operand, or if it is transposed between two steps of its depth.
    left_step: Word
    # The addresses of the two kernels to choose from. The second takes up to `most_few_rows` rows.
    tiled_kernel: Word
    few_rows_kernel: Word
    most_few_rows: Word
    # How many bits the right operand stores for one step of one column. Prefetching keeps pace with that.
    stored_bits: Word


def write_split() -> Module:
    function = Function(module := Module(), "kernel", 3)
    hints, launch, header = map(load_fields, function.parameters, (Hints, LaunchWords, Header))
    at = load_fields(launch.arguments + _SETTINGS, Settings)
    with function.when(hints.members.equals(0) | at.rows.equals(0) | hints.columns.equals(0)):
        function.finish()
    has_few_rows = at.rows <= hints.most_few_rows
    kernel = has_few_rows.select(hints.few_rows_kernel, hints.tiled_kernel)
    store_fields(function.parameters[1], LaunchWords, kernel=kernel)
    with function.when(has_few_rows):
        set_grid(function.parameters[1], *_grid_for_few_rows(hints, at, header.threads))
        function.finish()
    member_parts, row_parts, column_parts = _grid(hints, at, header.threads)
    multiple = (at.rows > 16 * hints.tile_rows * row_parts).select(hints.tile_rows, 2)
    _, rows, columns = set_grid(
        function.parameters[1],
        Axis(hints.members, member_parts, 1),
        Axis(at.rows, row_parts, (at.adds > 0).select(at.rows / hints.outer_rows, multiple)),
        Axis(hints.columns, column_parts, hints.granule),
    )
    store_fields(launch.arguments + _SETTINGS, Settings, **_blocks(hints, at, rows, columns))
    function.finish()
    return module


def _real(number: Register) -> Register:
    return number.astype(FLOAT64)


def _grid_for_few_rows(
    hints: Hints[Register], at: Settings[Register], threads: Register
) -> list[Axis[Operand]]:
    """The rows stay together, so that each element of the right operand is read by one task."""
    matrix_bytes = _real(at.depth) * _real(hints.columns) * _real(at.itemsize)
    count = task_count(_real(hints.members) * matrix_bytes * _real(at.rows + 1) / _BYTES_IN_A_CYCLE, threads)
    has_many_members = hints.members >= 4 * count
    member_parts = has_many_members.select(count, greatest_common_divisor(count, hints.members))
    return [
        Axis(hints.members, member_parts, 1),
        Axis(at.rows, 1, 1),
        Axis(hints.columns, count / member_parts, hints.granule),
    ]


def _grid(hints: Hints[Register], at: Settings[Register], threads: Register) -> list[Register]:
    """Into how many parts to cut the batch, the rows and the columns, for the least estimated time."""
    function, members = threads.function, hints.members
    row_tiles, panels = divided_up(at.rows, hints.tile_rows), divided_up(hints.columns, hints.tile_columns)
    tile_cycles = _real(at.depth + 8) * _real(hints.tile_rows * hints.tile_vectors) / 2
    most = task_count(_real(members) * _real(row_tiles) * _real(panels) * tile_cycles, threads)
    is_ragged = (hints.columns * at.itemsize % CACHE_LINE) > 0
    sharing = (function.constant(_STEPS_FOR_SHARING, FLOAT64) / _real(at.block_depth + 8)).at_most(1)
    sharing *= _real(is_ragged.select(2, 1))
    panel_price = _real(((at.packed_width > 0) & at.widen.equals(0)).select(1, 4)) / 2

    def cost(parts: list[Register]) -> Register:
        # A task packs or fetches its own panels, each at the price of some tiles, and reads its own rows.
        own = (_real(divided_up(row_tiles, parts[1])) + panel_price) * (
            _real(divided_up(panels, parts[2])) + 0.3
        )
        # Tasks side by side share a cache line in every row, and the next kernel is mostly cut by rows.
        own *= sharing * _real((parts[2] > 1).select(parts[2], 0)) / _real(panels) + 1
        # Smaller tasks even out the differences between the threads' speeds.
        rounds = _real(divided_up(parts[0] * parts[1] * parts[2], threads)) + _UNEVENNESS
        return _real(divided_up(members, parts[0])) * own * rounds

    count, least = Variable(most.at_most(threads)), Variable(function.constant(float("inf"), FLOAT64))
    best = [Variable(each) for each in (function.word(1), count.value, function.word(1))]
    with function.when(at.adds.equals(0)), function.forever() as leave:
        with function.loop(0, 2) as choice:
            even = greatest_common_divisor(count.value, members)
            member_parts = choice.equals(0).select(even, count.value.at_most(members))
            share = count.value / member_parts
            with function.loop(1, share + 1) as row_parts, function.when((share % row_parts).equals(0)):
                parts = [member_parts, row_parts, share / row_parts]
                with function.when((estimate := cost(parts)) < least.value):
                    for variable, value in zip([least, *best], [estimate, *parts], strict=True):
                        variable.value = value
        count.value *= 2
        leave.when(count.value > most)
    return [each.value for each in best]


def _stream(
    hints: Hints[Register],
    at: Settings[Register],
    block_depth: Register,
    block_width: Register,
    rows: Axis[Register],
) -> tuple[Register, Register]:
    """The `Stream` to prefetch, or 0, and how many of its bytes are due every `UNROLLED` steps of a tile."""
    panels, is_transposed = divided_up(hints.columns, hints.tile_columns), hints.is_transposed > 0
    is_thin = (hints.columns <= block_width) & at.widen.equals(0)
    by_rows = is_thin & ~is_transposed & (at.depth <= block_depth)
    by_depth = is_thin & is_transposed & at.packed_width.equals(0) & at.right_column_step.equals(at.itemsize)
    is_left_wider = (hints.left_step > at.right_depth_step) & rows.parts.equals(1)
    stream = by_depth.select(is_left_wider.select(Stream.LEFT_DEPTH, Stream.RIGHT_DEPTH), 0)
    step = (by_rows | is_left_wider).select(hints.left_step, at.right_depth_step).at_least(0)
    shares = by_rows.select(at.depth, divided_up(longest_part(rows), hints.tile_rows)).at_least(1) * panels
    due = divided_up(step * by_rows.select(hints.tile_rows * UNROLLED, UNROLLED), shares)
    return by_rows.select(Stream.LEFT_ROWS, stream), due


def _blocks(
    hints: Hints[Register], at: Settings[Register], rows: Axis[Register], columns: Axis[Register]
) -> dict[str, Register]:
    """The settings that depend on the size of a task."""
    itemsize, granule, is_packed, is_transposed = (
        at.itemsize,
        hints.granule,
        at.packed_width > 0,
        hints.is_transposed > 0,
    )
    is_large = at.rows.at_most(hints.columns) >= _LARGE_SIDE
    is_middling = is_large & (at.rows * hints.columns * itemsize <= _CACHED_RESULT_BYTES)
    block_depth = (is_transposed & is_middling & ~is_packed).select(hints.shallow_block_depth, at.block_depth)
    most_rows, most_columns = longest_part(rows), longest_part(columns)

    granule_bytes, granules = block_depth * granule * itemsize, divided_up(most_columns, granule)
    has_few_rows = _real(most_rows) * _real(at.depth) * _real(itemsize) <= _FEW_ROWS_BYTES
    is_narrow = has_few_rows & (2 * granule_bytes <= _NARROW_BLOCK_BYTES)
    most_bytes = is_packed.select(_PACKED_BLOCK_BYTES, is_narrow.select(_NARROW_BLOCK_BYTES, BLOCK_BYTES))
    block_width = (
        divided_up(granules, divided_up(granules, (most_bytes / granule_bytes).at_least(1))) * granule
    )

    packs_left = is_transposed & (block_width >= 3 * hints.tile_columns) | (at.interleave_left > 0)
    packed_rows_bytes = (
        divided_up(most_rows * itemsize, MOST_PACKED_ROW_BLOCK_BYTES) * MOST_PACKED_ROW_BLOCK_BYTES
    )
    # A right operand that is packed already is prefetched in the other order.
    fits = packed_rows_bytes.at_most(MOST_KEPT_BYTES + 1) * block_depth <= MOST_KEPT_BYTES
    keeps_left = packs_left & fits & (most_columns > block_width) & ~is_packed
    word = itemsize.function.word
    row_block = ((word(_ROW_BLOCK_BYTES) / (block_width * itemsize * 24)).at_least(1) * 24).at_most(
        MOST_ROW_BLOCK
    )
    stored_bytes = UNROLLED * hints.tile_columns * hints.stored_bits / 8
    stride = divided_up(stored_bytes, divided_up(edge(rows, 1), hints.tile_rows))
    stream, streamed_bytes = _stream(hints, at, block_depth, block_width, rows)
    stride = (stream > 0).select(streamed_bytes, is_packed.select(stride, 0))
    return {
        "block_depth": block_depth,
        "block_width": block_width,
        "row_block": packs_left.select(word(MOST_PACKED_ROW_BLOCK_BYTES) / itemsize, row_block),
        "packs_left": packs_left.astype(INT64),
        "keeps_left": keeps_left.astype(INT64),
        "prefetch_stride": stride.at_most(CACHE_LINE),
        "stream": stream,
    }
