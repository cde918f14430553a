"""Chooses how a loop nest is vectorised, unrolled, tiled and split, from the sizes known at compile time."""

from typing import NamedTuple

from oarlock.graph.dtypes import FLOAT32, FLOATS
from oarlock.graph.sizes import Size
from oarlock.kernels.compiler import REDUCTIONS, LoopNest
from oarlock.kernels.cpu.codegen.arithmetic import cycles, is_slow
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.codegen.transposing import ROWS_AT_ONCE

# With up to this many results, a reduction has too few rows to share out, and is cut into parts instead.
_MOST_SPLIT_ROWS = 64
# The same limit where the last axis is kept. Split this way, each thread reads the rows that it wrote in the
# kernel before.
MOST_SPLIT_COLUMNS = 1024
_MOST_UNROLLED = 4
# So many terms may be summed in float32.
MOST_NARROW_TERMS = 32
# The tiles of this many accesses fit a thread's scratch memory.
_MOST_TILED_ACCESSES = 8
# So do the running states of this many reductions, between row blocks.
_MOST_SAVED_REDUCTIONS = 16


class Tiling(NamedTuple):
    """The loads of these `accesses` have their adjacent elements along `axis`, and not along the last one.

    Row by row, they would use one element of each cache line that they touch. So the two axes are cut into
    tiles, and each load reads a transposed copy of its tile in scratch memory. Stores need no such help,
    since a copy that transposes walks along the rows of its result.
    """

    axis: int
    accesses: tuple[int, ...]


class Form(NamedTuple):
    """The choices that the code generator makes from the sizes that are known at compile time."""

    lanes: int
    # How many elements are left after a row's whole vectors, if that is known.
    tail: int | None
    # For each axis: its size if it is a short reduced one, whose loop is written out.
    unrolled: tuple[int | None, ...]
    # Whether each lane adds so few terms that float32 is as accurate as NumPy's pairwise sum.
    has_short_sums: bool
    can_split: bool
    # Whether a reduction down the columns takes a few rows at a time across many columns. Column by column it
    # would read one cache line of each row, which no processor prefetches. The results are the same.
    has_row_blocks: bool
    # An epilogue is given short pieces of rows, which end before the processor has begun to prefetch them.
    prefetches_rows: bool
    tiling: Tiling | None
    # The target's own answer.
    converts_float16: bool
    # Whether it is an epilogue that adds to its task's partial sums. See `column_sums.py`.
    adds_to_partials: bool = False


def form_of(nest: LoopNest, target: Target, *, is_epilogue: bool) -> Form:
    lanes, last, terms = _lanes(nest, target, is_epilogue), nest.shape[-1], nest.extent(reduced=True)
    tail = last % lanes if isinstance(last, int) else None
    if is_epilogue and any(nest.reduced):
        return Form(
            lanes,
            tail,
            (),
            True,
            can_split=False,
            has_row_blocks=False,
            prefetches_rows=True,
            tiling=None,
            converts_float16=target.converts_float16,
            adds_to_partials=True,
        )
    is_window = isinstance(terms, int) and 0 < terms <= _MOST_UNROLLED and not nest.reduced[-1]
    unrolled = tuple(
        size if is_window and flag and isinstance(size, int) else None
        for size, flag in zip(nest.shape, nest.reduced, strict=True)
    )
    is_short = isinstance(terms, int) and terms <= MOST_NARROW_TERMS * (lanes if nest.reduced[-1] else 1)
    can_split = _can_split(nest) and not is_short
    has_row_blocks = not is_short and _suits_row_blocks(nest, lanes)
    tiling = None if is_epilogue else _tiling(nest)
    return Form(
        lanes,
        tail,
        unrolled,
        is_short,
        can_split,
        has_row_blocks,
        is_epilogue,
        tiling,
        target.converts_float16,
    )


def _suits_row_blocks(nest: LoopNest, lanes: int) -> bool:
    if nest.reduced[-1] or sum(nest.reduced) != 1 or nest.checks or len(passes := nest.passes()) != 1:
        return False
    is_narrow = isinstance(nest.shape[-1], int) and nest.shape[-1] <= lanes
    return not is_narrow and len(passes[0][0]) <= _MOST_SAVED_REDUCTIONS


def _tiling(nest: LoopNest) -> Tiling | None:
    """Tiles change the order of the points, which would show in a reduction, a scatter or a failed check."""
    is_long = [not isinstance(size, int) or size >= ROWS_AT_ONCE for size in nest.shape]
    is_scatter = any(store.offset is not None for store in nest.stores)
    if any(nest.reduced) or is_scatter or nest.checks or not is_long[-1]:
        return None
    not_only_loaded = {each.detail for each in nest.instructions if each.kind in ("gather", "position")}
    not_only_loaded |= {store.access for store in nest.stores}
    along: dict[int, list[int]] = {}
    for number, (_, strides, _) in enumerate(nest.accesses):
        if number not in not_only_loaded and stride_class(strides[-1]) is None:
            for axis, stride in enumerate(strides):
                if stride_class(stride) == 1 and is_long[axis]:
                    along.setdefault(axis, []).append(number)
    if not along:
        return None
    axis = max(along, key=lambda each: len(along[each]))
    return Tiling(axis, tuple(along[axis][:_MOST_TILED_ACCESSES]))


def _can_split(nest: LoopNest) -> bool:
    rows = nest.extent(reduced=False)
    passes, most = nest.passes(), _MOST_SPLIT_ROWS if nest.reduced[-1] else MOST_SPLIT_COLUMNS
    return any(nest.reduced) and isinstance(rows, int) and rows <= most and len(passes) == 1


def columns_collide(nest: LoopNest) -> bool:
    """Whether two columns of a scatter could write the same element."""
    varies, _ = nest.dependence
    return any(
        len(nest.shape) - 1 in varies[store.offset] or nest.accesses[store.access].strides[-1] == 0
        for store in nest.stores
        if store.offset is not None
    )


def cycles_per_element(nest: LoopNest) -> float:
    """A rough cost, to decide how many threads are worth waking."""
    varies, _ = nest.dependence
    inner = [
        each for each, axes in zip(nest.instructions, varies, strict=True) if axes or each.kind in REDUCTIONS
    ]
    return (sum(cycles(each.kind, each.dtype) for each in inner) + 2 * len(nest.stores)) / 8


def _lanes(nest: LoopNest, target: Target, is_epilogue: bool) -> int:
    """Elements per iteration. Several registers hide latency, but add code and waste at a row's end."""
    if columns_collide(nest):
        return 1
    varies, _ = nest.dependence
    body = [each for each, axes in zip(nest.instructions, varies, strict=True) if len(nest.shape) - 1 in axes]
    if is_epilogue:  # The sums are not held in registers for long, so their width does not count.
        body = [each for each in body if each.kind not in REDUCTIONS]
    widest = max([each.dtype.itemsize for each in body if each.dtype in FLOATS] + [FLOAT32.itemsize])
    # Rows of unknown length are often short in a reduction, as in a softmax over a few tokens.
    has_long_rows = nest.shape[-1] >= 128 if isinstance(nest.shape[-1], int) else not any(nest.reduced)
    has_long_chain = any(
        cycles(each.kind, each.dtype) >= 6 and not is_slow(each.kind, each.dtype) for each in body
    )
    registers = 1 if len(body) >= 48 else 4 if has_long_rows and has_long_chain else 2
    lanes, length = target.vector_bytes // widest, nest.shape[-1]
    # A short row is faster with fewer registers if that leaves it no partial vector.
    while (
        registers > 1
        and isinstance(length, int)
        and length < 256
        and length % (lanes * registers)
        and (length % lanes == 0 or length < lanes)
    ):
        registers //= 2
    # A row that fills at most half a register gets a narrower one, which may need no mask.
    if isinstance(length, int) and 1 < length <= lanes // 2 and not is_epilogue:
        return 1 << (length - 1).bit_length()
    return lanes * registers


def stride_class(stride: Size) -> int | None:
    return stride if isinstance(stride, int) and stride in (0, 1, -1) else None
