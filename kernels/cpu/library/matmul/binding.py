"""The arguments of a matmul's kernel, and of the kernel that packs its right operand ahead of time."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from oarlock.graph.dtypes import INDICES
from oarlock.graph.ir.calls import Matmul, Pack
from oarlock.graph.ir.views import Strided
from oarlock.graph.sizes import Size, SizeValues, derive, floor_divide, product
from oarlock.kernels.cpu.codegen.arguments import Address, Argument, Pointer, address_of, byte_steps
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.library.limits import has_whole_steps
from oarlock.kernels.cpu.library.matmul.blocks import GROUP_BYTES, Settings, write_blocks
from oarlock.kernels.cpu.library.matmul.few_rows import MOST_ROWS, Storage, most_rows, write_few_rows
from oarlock.kernels.cpu.library.matmul.layout import PanelLayout
from oarlock.kernels.cpu.library.matmul.packing import write_left_interleaving
from oarlock.kernels.cpu.library.matmul.splitting import SHALLOW_BYTES, Hints, write_split
from oarlock.kernels.cpu.library.matmul.steps import Step, step_for
from oarlock.kernels.cpu.library.matmul.tiles import UNROLLED, tiles_for
from oarlock.kernels.cpu.library.matmul.tiling import Tiling
from oarlock.kernels.cpu.library.matmul.widening import ByteSettings, write_widening
from oarlock.kernels.cpu.runtime.tasks import Launch, ceiling, launch_by_rows

# At this depth a tile's rows take under a third of a 32 KiB cache, and a block has a panel for each of them.
_DEPTH_BYTES = 1536


def _block_depth(depth: int, itemsize: int, most_bytes: int) -> int:
    """The depth of each of the fewest equal blocks whose rows have at most `most_bytes`."""
    blocks = max(1, -(-depth * itemsize // most_bytes))
    return max(1, -(-depth // (blocks * UNROLLED))) * UNROLLED


def _tiling(target: Target, step: Step, right: Strided, is_packed: bool = False) -> Tiling:
    return Tiling(target, step, right.shape[-1], step.depth > 1 and right.strides[-2] != 1 and not is_packed)


def _step_of_pack(call: Pack, target: Target) -> Step:
    return step_for(target, call.left_dtype or call.matrix.dtype, call.matrix.dtype, call.accumulator)


def _in_steps(view: Strided, axis: int, step: Step) -> Strided:
    """The view of the first element of each step, where `axis` is the innermost of the depth."""
    return view.sliced(axis % view.rank, 0, floor_divide(view.shape[axis], step.depth), step.depth)


class PackKernel:
    """The `BuiltInKernel` for `Pack`. It writes the panels that a matmul otherwise packs in every run."""

    def __init__(self, call: Pack, target: Target) -> None:
        self._call = call
        self._tiling = _tiling(target, _step_of_pack(call, target), call.matrix)
        self._blocks = compile_once("blocks", target, write_blocks)

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        tiling, step = self._tiling, self._tiling.tile.step
        matrix = _in_steps(self._call.matrix, 0, step)
        (depth, columns), itemsize, panel = matrix.shape, step.accumulator.itemsize, tiling.tile.columns
        words: list[Argument] = [address_of(matrix), Address(self._call.result), tiling.words.pack, depth]
        words += [derive(_block_depth, depth, itemsize, _DEPTH_BYTES), tiling.padded(columns)]
        words += [step.packed_word.itemsize, *byte_steps(matrix), columns, panel]
        return launch_by_rows(
            self._blocks.address("packing_only"), words, ceiling(columns, panel), depth * columns
        )


def packed_layout(call: Pack, target: Target) -> PanelLayout:
    """What `PackKernel` makes of a matrix of known size that fills its buffer."""
    matrix, (depth, columns) = call.matrix, SizeValues({}).of(call.matrix.shape)
    tile, _ = tiles_for(target, step := _step_of_pack(call, target), columns)
    block_depth = _block_depth(depth // step.depth, step.accumulator.itemsize, _DEPTH_BYTES) * step.depth
    return PanelLayout(
        matrix.dtype, depth, columns, not matrix.is_contiguous, block_depth, tile.columns, step.depth
    )


def listed_axes(sizes: Sequence[Size], *steps: Sequence[Size]) -> list[Size]:
    """The axes as argument words, as `Settings` describes them. Contiguous neighbours are merged."""
    merged: list[list[Size]] = []
    for size, *own in reversed(list(zip(sizes, *steps, strict=True))):
        if merged and own == [step * merged[-1][0] for step in merged[-1][1:]]:
            merged[-1][0] *= size
        elif size != 1:
            merged.append([size, *own])
    merged = merged or [[1, *[0] * len(steps)]]
    return [len(merged), *(word for axis in merged for word in axis)]


def _storage_for_few_rows(call: Matmul) -> Storage | None:
    """How the kernel for few rows would read the right operand, or None if it can never run this call."""
    left, right = call.left, call.right
    first_depth = right.rank - 2 + call.row_axes
    depth_axes, _, element_step, *_ = listed_axes(left.shape[first_depth:], left.strides[first_depth:])
    if call.adds or depth_axes != 1 or right.dtype in INDICES:
        return None
    if call.is_packed:
        return Storage.PANELS
    if right.dtype != call.accumulator:
        return None
    if right.strides[-2] == element_step == 1:
        return Storage.COLUMNS
    return Storage.ROWS if right.strides[-1] == 1 else None


def _most_few_rows(call: Matmul, storage: Storage) -> Size:
    """Up to how many rows the kernel for few rows runs. It is 0 if the known sizes rule that kernel out."""
    most = derive(most_rows, MOST_ROWS[storage], *call.right.shape[-2:])
    rows = product(call.left.shape[call.right.rank - 2 :][: call.row_axes])
    limit = most if isinstance(most, int) else MOST_ROWS[storage]
    return 0 if isinstance(rows, int) and rows > limit else most


class MatmulKernel:
    """The `BuiltInKernel` for `Matmul`."""

    def __init__(self, call: Matmul, target: Target) -> None:
        step = step_for(target, call.left.dtype, call.right.dtype, call.accumulator)
        self._tiling = _tiling(target, step, call.right, call.is_packed)
        self._interleave_left = None
        if step.depth > 1:  # From here on, the depth is counted in steps.
            call = replace(call, right=_in_steps(call.right, -2, step))
            if has_whole_steps(call.left, step.depth):
                call = replace(call, left=_in_steps(call.left, -1, step))
            else:
                write = functools.partial(write_left_interleaving, GROUP_BYTES)
                self._interleave_left = compile_once("left_interleaving", target, write)
        self._call = call
        self._blocks = compile_once("blocks", target, write_blocks)
        self._split = compile_once("split_matmul", target, write_split)
        storage, self._few_rows = (
            None if self._interleave_left else _storage_for_few_rows(call),
            None,
        )
        self._most_few_rows = _most_few_rows(call, storage) if storage else 0
        if storage and self._most_few_rows != 0:
            write = functools.partial(write_few_rows, storage, self._tiling.tile)
            self._few_rows = compile_once(("few_rows", storage.name, self._tiling.tile), target, write)
        self._widen = None
        if step.widens or step.may_saturate:
            write = functools.partial(write_widening, self._tiling.tile)
            self._widen = compile_once(("widening", self._tiling.tile), target, write)

    def _widening_arguments(self) -> Pointer:
        call, tiling, zero = self._call, self._tiling, self._call.right_zero
        (depth, columns), (depth_step, column_step) = call.right.shape[-2:], byte_steps(call.right)[-2:]
        settings = ByteSettings[Argument](
            zero_count=columns if zero else 0,
            depth=depth,
            block_depth=derive(_block_depth, depth, tiling.tile.dtype.itemsize, _DEPTH_BYTES),
            packed_width=tiling.padded(columns) if call.is_packed else 0,
            pack=tiling.words.pack,
            depth_step=depth_step,
            column_step=column_step,
        )
        return Pointer([address_of(zero or call.right), *settings])

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        call, tile, left, right = self._call, self._tiling.tile, self._call.left, self._call.right
        first_row, first_depth = right.rank - 2, right.rank - 2 + call.row_axes
        (depth, columns), itemsize = right.shape[-2:], tile.dtype.itemsize
        batch, row_sizes = left.shape[:first_row], left.shape[first_row:first_depth]
        result = call.target or call.result.whole().reshaped((*left.shape[:first_depth], columns))
        assert result is not None
        left_steps, right_steps, result_steps = map(byte_steps, (left, right, result))
        if call.is_packed:
            right_steps = [0] * right.rank
        axes = listed_axes(batch, *(steps[:first_row] for steps in (left_steps, right_steps, result_steps)))
        axes += (left_rows := listed_axes(row_sizes, left_steps[first_row:first_depth]))
        axes += (left_depth := listed_axes(left.shape[first_depth:], left_steps[first_depth:]))
        axes += listed_axes(row_sizes, result_steps[first_row:first_depth])
        # The settings that are 0 here are chosen by the split function.
        settings = Settings[Argument](
            rows=product(row_sizes),
            depth=depth,
            itemsize=itemsize,
            block_depth=derive(_block_depth, depth, itemsize, _DEPTH_BYTES),
            block_width=0,
            row_block=0,
            packed_width=self._tiling.padded(columns) if call.is_packed else 0,
            right_depth_step=right_steps[-2],
            right_column_step=right_steps[-1],
            packs_left=0,
            keeps_left=0,
            interleave_left=self._interleave_left.address() if self._interleave_left else 0,
            adds=int(call.adds),
            prefetch_stride=0,
            stream=0,
            epilogue=epilogue[0],
            epilogue_arguments=epilogue[1],
            widen=self._widen.address() if self._widen else 0,
            widen_arguments=self._widening_arguments() if self._widen else 0,
        )
        is_transposed = (
            tile.step.depth == 1 and left_rows[0] == 1 and left_rows[2] == itemsize != left_depth[2]
        )
        hints = Hints(
            members=product(batch),
            columns=columns,
            tile_rows=tile.rows,
            tile_columns=tile.columns,
            tile_vectors=tile.vectors,
            granule=math.lcm(tile.columns, column_multiple),
            outer_rows=row_sizes[0],
            is_transposed=int(is_transposed),
            shallow_block_depth=derive(_block_depth, depth, itemsize, SHALLOW_BYTES) if is_transposed else 0,
            left_step=left_depth[2] if is_transposed else left_rows[2],
            tiled_kernel=self._blocks.address(),
            few_rows_kernel=self._few_rows.address() if self._few_rows else 0,
            most_few_rows=self._most_few_rows,
            stored_bits=8 * (tile.step.packed_word.itemsize if self._widen else itemsize),
        )
        words = [*map(address_of, (left, right, result)), *self._tiling.words, *settings, *axes]
        return Launch(self._blocks.address(), words, self._split.address(), hints, takes_any_order=True)
