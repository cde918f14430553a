"""The arguments of the Winograd kernels, and the sizes of their blocks."""

import math

from oarlock.graph.dtypes import FLOAT32
from oarlock.graph.ir.calls import WinogradCall, WinogradConv
from oarlock.graph.sizes import SizeValues, derive, floor_divide
from oarlock.kernels.cpu.codegen.arguments import WORD, Address, Argument, Pointer
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import CACHE_LINE, Target
from oarlock.kernels.cpu.library.matmul.tiling import Tiling
from oarlock.kernels.cpu.library.winograd import choice
from oarlock.kernels.cpu.library.winograd.blocks import FLOAT, MOST_POINTS, Settings, point_bytes
from oarlock.kernels.cpu.library.winograd.choice import DIRECT, LARGEST_SIDE, ROW_BLOCK
from oarlock.kernels.cpu.library.winograd.filter_grad import write_filter_grad
from oarlock.kernels.cpu.library.winograd.forward import write_forward
from oarlock.kernels.cpu.library.winograd.splitting import Hints, write_split
from oarlock.kernels.cpu.library.winograd.transforms import Algorithm
from oarlock.kernels.cpu.runtime.tasks import SCRATCH_BYTES, Launch, ceiling

# With no more columns in a panel, and channels in a matmul, the panels fit in the second-level cache.
_MOST_COLUMNS, _MOST_CHUNK = 32, 64
_MOST_TILES = 64
# The filter's gradient transforms the output's gradient again for each block of this many input channels.
_GRADIENT_CHUNKS = 2


class WinogradKernel:
    """The `BuiltInKernel` for `WinogradConv` and `WinogradFilterGrad`."""

    def __init__(self, call: WinogradCall, target: Target) -> None:
        self._call, self._side = call, choice.tile_side(call)
        self._is_forward = is_forward = isinstance(call, WinogradConv)
        self._inputs, self._outputs = SizeValues({}).of(call.channels)
        self._tiling = Tiling(target, FLOAT32, min(self._outputs, _MOST_COLUMNS))
        self._piece = math.gcd(call.group, self._tiling.tile.columns, self._inputs)
        self._lanes = lanes = min(self._piece, target.vector_bytes // FLOAT)
        self._algorithms = [Algorithm(target, side, lanes, not is_forward) for side in (self._side, DIRECT)]
        write = write_forward if is_forward else write_filter_grad
        self._kernel = compile_once(("winograd", is_forward), target, write)
        self._split = compile_once("split_winograd", target, write_split)

    def _blocks(self) -> dict[str, int]:
        """The `Settings` for the largest block that fits in scratch memory."""
        inputs, row_bytes = self._inputs, self._tiling.tile.columns * FLOAT
        chunk = -(-inputs // (-(-inputs // _MOST_CHUNK) * self._piece)) * self._piece
        chunks = -(-inputs // chunk) if self._is_forward else _GRADIENT_CHUNKS
        pixel_bytes = max(inputs, self._outputs) * FLOAT + -max(inputs, self._outputs) * FLOAT % CACHE_LINE
        for tiles in range(_MOST_TILES, 0, -1):
            depth, rows = (chunk, tiles) if self._is_forward else (tiles, chunk)
            panels = chunks * MOST_POINTS * point_bytes(tiles, chunk * FLOAT)
            products = panels + MOST_POINTS * point_bytes(depth, row_bytes)
            zeros = products + MOST_POINTS * point_bytes(rows, row_bytes)
            output_tables = zeros + 2 * pixel_bytes
            if output_tables + (tiles + 1) * LARGEST_SIDE * LARGEST_SIDE * WORD <= SCRATCH_BYTES:
                break
        return {
            "block_tiles": tiles,
            "block_channels": chunks * chunk,
            "chunk": chunk,
            "panels": panels,
            "products": products,
            "zeros": zeros,
            "discarded": zeros + pixel_bytes,
            "output_tables": output_tables,
        }

    def launch(self, epilogue: tuple[Argument, Argument], column_multiple: int) -> Launch:
        call, side, (down, across) = self._call, self._side, self._call.geometry
        batch, weight_step = call.image.shape[0], call.group * FLOAT
        is_flipped = isinstance(call, WinogradConv) and call.is_flipped
        parts = 1 if self._is_forward else call.result.shape[0]
        settings = Settings[Argument](
            batch=batch,
            height=down.size,
            width=across.size,
            inputs=self._inputs,
            rows=down.output_size,
            columns=across.output_size,
            outputs=self._outputs,
            top=down.before,
            left=across.before,
            group=call.group,
            piece=self._piece,
            first_weight=8 * weight_step if is_flipped else 0,
            weight_step=-weight_step if is_flipped else weight_step,
            is_direct=derive(choice.direct_is_faster, side, *choice.sizes_of(call)),
            parts=parts,
            epilogue=epilogue[0],
            epilogue_arguments=epilogue[1],
            **self._blocks(),
        )
        tiles_across = ceiling(across.output_size, side)
        points = batch * ceiling(down.output_size, side) * tiles_across * (side + 2) ** 2
        if self._is_forward:
            rows = batch * ceiling(down.output_size, ROW_BLOCK), tiles_across, choice.FILTER_PRICE
        else:
            rows = self._inputs // self._piece, self._piece, choice.TILE_PRICE
        hints = Hints(
            parts,
            *rows,
            columns=self._outputs,
            granule=math.lcm(self._tiling.tile.columns, column_multiple),
            cycles=floor_divide(points * self._inputs * self._outputs, self._lanes),
        )
        words: list[Argument] = [
            *(Address(each.buffer, each.offset) for each in call.operands),
            Address(call.result),
        ]
        words += [*self._tiling.words, *(Pointer(each.words) for each in self._algorithms), *settings]
        return Launch(self._kernel.address(), words, self._split.address(), hints, takes_any_order=True)
