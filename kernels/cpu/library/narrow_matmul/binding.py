"""The arguments of a narrow matmul, and the choice of its kernel and its tasks at each bind."""

import functools
import math
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import FLOAT32, FLOAT64
from oarlock.graph.ir.calls import NarrowMatmul
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.cpu.codegen.arguments import (
    Address,
    Argument,
    Word,
    address_of,
    load_fields,
    store_fields,
)
from oarlock.kernels.cpu.codegen.builder import Function, Module, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.library import limits
from oarlock.kernels.cpu.library.matmul.tiling import Tiling
from oarlock.kernels.cpu.library.narrow_matmul.direct import write_direct
from oarlock.kernels.cpu.library.narrow_matmul.layout import PANEL
from oarlock.kernels.cpu.library.narrow_matmul.panels import Encoding, Settings
from oarlock.kernels.cpu.library.narrow_matmul.tiled import MOST_BLOCK_DEPTH, write_tiled
from oarlock.kernels.cpu.runtime.tasks import Axis, Header, Launch, LaunchWords, ceiling, set_grid, task_count

# With more rows of floats, it is faster to store the wide weights than to widen them again.
_MOST_DIRECT_ROWS = 16
# A block of wide weights stays in the second-level cache.
_BLOCK_BYTES = 192 * 1024
_MOST_BLOCK_WIDTH = 512
# The most depth of one iteration: for integers that share bytes, and for wider values.
_UNROLLED_FIELDS, _UNROLLED = limits.MOST_QUANTIZED_BLOCK, 8


class _Hints(NamedTuple, Generic[Word]):
    rows: Word
    depth: Word
    columns: Word
    # Tasks begin on multiples of this many columns.
    granule: Word
    # The addresses of the kernels, or 0 for one that is never needed.
    direct_kernel: Word
    tiled_kernel: Word


def _encoding(call: NarrowMatmul, depth: int) -> Encoding:
    block_depth = call.block_size if call.block_axis == 0 else 0
    if call.left_scales is not None:
        unrolled = depth // SizeValues({})(call.left_scales.shape[1])
    elif call.bits < 8:
        unrolled = max(math.gcd(depth, block_depth, _UNROLLED_FIELDS), 32 // call.bits)
    else:
        unrolled = math.gcd(block_depth, _UNROLLED)
    return Encoding(
        call.values.dtype,
        call.bits,
        call.is_signed,
        call.offset,
        call.block_axis,
        call.block_size,
        call.scales.dtype if call.scales else None,
        call.zeros.dtype if call.zeros else None,
        unrolled,
        depth % unrolled > 0,
    )


class NarrowMatmulKernel:
    """The `BuiltInKernel` for `NarrowMatmul`."""

    def __init__(self, call: NarrowMatmul, target: Target) -> None:
        self._call, rows, has_integer_rows = call, call.left.shape[0], call.left_scales is not None
        self._depth = SizeValues({})(call.left.shape[1])
        encoding = _encoding(call, self._depth)
        self._split = compile_once("split_narrow", target, _write_split)
        self._direct = self._tiled = self._tiling = None
        if has_integer_rows or not isinstance(rows, int) or rows <= _MOST_DIRECT_ROWS:
            write = functools.partial(write_direct, encoding, has_integer_rows, target)
            self._direct = compile_once(("narrow_direct", encoding, has_integer_rows), target, write)
        if not has_integer_rows and not (isinstance(rows, int) and rows <= _MOST_DIRECT_ROWS):
            # The target's first tile, whose width is a power of two, is the best for so many columns.
            self._tiling = Tiling(target, FLOAT32, 3 * limits.MOST_PANEL_BYTES)
            form = (encoding, self._tiling.tile.columns)
            self._tiled = compile_once(
                ("narrow_tiled", *form), target, functools.partial(write_tiled, *form, target)
            )

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        call, depth = self._call, self._depth
        step_bytes = 4 if call.bits < 8 else call.values.dtype.itemsize
        rows, columns = call.result.shape
        granule = math.lcm(PANEL, column_multiple, self._tiling.tile.columns if self._tiling else 1)
        block_depth = -(-depth // (-(-depth // MOST_BLOCK_DEPTH) * _UNROLLED_FIELDS)) * _UNROLLED_FIELDS
        block_width = min(_BLOCK_BYTES // (4 * block_depth), _MOST_BLOCK_WIDTH)
        settings = Settings[Argument](
            depth=depth,
            left_step=call.left.strides[0] * call.left.dtype.itemsize,
            result_step=columns * 4,
            panel_step=PANEL * ceiling(call.stored_depth * call.bits, 8 * step_bytes) * step_bytes,
            blocks=ceiling((depth, columns)[call.block_axis], call.block_size) if call.block_size else 1,
            block_depth=block_depth,
            block_width=max(block_width // granule, 1) * granule,
            epilogue=epilogue[0],
            epilogue_arguments=epilogue[1],
        )
        operands = (call.left, call.left_scales, call.left_sums, call.values, call.scales, call.zeros)
        words: list[Argument] = [
            *(address_of(each or call.values) for each in operands),
            Address(call.result),
        ]
        words += [*settings, *(self._tiling.words if self._tiling else ())]
        kernels = [each.address() if each else 0 for each in (self._direct, self._tiled)]
        hints = _Hints(rows, depth, columns, granule, *kernels)
        return Launch(max(kernels), words, self._split.address(), hints, takes_any_order=True)


def _write_split() -> Module:
    function = Function(module := Module(), "kernel", 3)
    given, launch, header = function.parameters
    hints, threads = load_fields(given, _Hints), load_fields(header, Header).threads
    with function.when(hints.rows.equals(0)):
        function.finish()
    is_tiled = (hints.rows > _MOST_DIRECT_ROWS) & (hints.tiled_kernel > 0)
    store_fields(launch, LaunchWords, kernel=is_tiled.select(hints.tiled_kernel, hints.direct_kernel))
    # A core makes about 16 multiply-adds in a cycle, and reading and widening costs as much as two rows.
    weights = (hints.depth * hints.columns).astype(FLOAT64)
    count = task_count(weights * (hints.rows + 2).astype(FLOAT64) / 16, threads)
    # Each task widens its own columns and reads its own rows, so the squarest tasks repeat the least.
    row_parts = Variable(function.word(1))
    with function.loop(2, count + 1) as parts:
        is_tall = hints.rows / parts >= (hints.columns * parts / count).at_least(_MOST_DIRECT_ROWS)
        row_parts.value = (is_tall & (count % parts).equals(0)).select(parts, row_parts.value)
    set_grid(
        launch,
        rows=Axis(hints.rows, row_parts.value, 4),
        columns=Axis(hints.columns, count / row_parts.value, hints.granule),
    )
    function.finish()
    return module
