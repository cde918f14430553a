"""The launches of `Scan` and `FindTrue`. `scans.cuh` has the kernels and describes the method."""

import math
from collections.abc import Mapping

from oarlock.graph.dtypes import FLOATS, DType
from oarlock.graph.ir.calls import Call, FindTrue, Scan, ScanKind
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.gpu.arithmetic import C_TYPES
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.generated_call import Stage, Stages, header, kernel_source
from oarlock.kernels.gpu.loop_nest import power_of_two

# These are the same as in the CUDA code.
_THREADS, _ITEMS = 256, 4
_LARGEST_ACCUMULATOR = 24
_WARP = 32
# A large GPU runs about this many blocks at once. Lines that make far fewer are cut into parts.
ENOUGH_BLOCKS = 1024
# A line of up to this many tiles is walked sooner than a second launch would start.
_MOST_TILES_LEFT_WHOLE = 4
_LAYOUT = ("lines", "length", "columns", "team_size", "spacing", "part_length")


def scan_stages(context: GPUContext, call: Scan, size: SizeValues) -> Stages:
    factors = "elements" if call.factors is None else "factors"
    accumulator, c_type = _accumulator(call.kind, call.elements.dtype), C_TYPES[call.elements.dtype]
    statement = (
        f"scans::scan(layout, elements, {factors}, result, scratch, reverse, exclusive, "
        f"[]({c_type} element, {c_type} factor, i64 step) {{ return {accumulator}; }});"
    )
    options = {"reverse": int(call.reverse), "exclusive": int(call.exclusive)}
    return _stages(call, statement, options, *size.of(call.elements.shape))


def find_true_stages(context: GPUContext, call: FindTrue, size: SizeValues) -> Stages:
    statement = "scans::find_true(layout, mask, result, scratch, room);"
    return _stages(call, statement, {"room": size(call.result.shape[0])}, 1, size(call.mask.shape[0]), 1)


def _accumulator(kind: ScanKind, dtype: DType) -> str:
    """The expression for the accumulator of one `element`. Integers wrap round, as only unsigned ones may."""
    match kind:
        case ScanKind.SUM:
            return "Sum<double>{element}" if dtype in FLOATS else "Sum<u64>{(u64)element}"
        case ScanKind.PRODUCT:
            return "scans::ScaledProduct::of(element)" if dtype in FLOATS else "Product<u64>{(u64)element}"
        case ScanKind.LOG_SUM_EXP:
            return "scans::LogSumExp{element}"
        case ScanKind.LINEAR:
            return "scans::Linear{element, scans::ScaledProduct::of(factor)}"
    return f"scans::LastExtreme<{C_TYPES[dtype]}, {str(kind is ScanKind.ARGMAX).lower()}>{{element, step}}"


def _stages(
    call: Call, statement: str, options: Mapping[str, int], batch: int, length: int, columns: int
) -> Stages:
    body = [f"const scans::Layout layout = {{{', '.join(_LAYOUT)}, only_totals != 0}};", statement]
    code = header("scans.cuh") + kernel_source(call, _THREADS, [*_LAYOUT, *options, "only_totals"], body)
    # Neighbouring threads take neighbouring columns, so that their accesses are coalesced.
    lines, spacing = batch * columns, power_of_two(columns, _WARP)
    team_size = power_of_two(-(-length // _ITEMS), _THREADS // spacing)
    blocks, tile = -(-lines // (_THREADS // team_size)), team_size * _ITEMS
    tiles, parts = max(-(-length // tile), 1), 1
    if tiles > _MOST_TILES_LEFT_WHOLE:
        # With the square root as a limit, no team reads more totals than elements.
        parts = max(min(ENOUGH_BLOCKS // blocks, math.isqrt(length)), 1)
    tiles_in_part = -(-tiles // parts)
    parts = -(-tiles // tiles_in_part)
    numbers = (lines, length, columns, team_size, spacing, tiles_in_part * tile, *options.values())
    writing = Stage(code, (blocks, parts), (_THREADS,), (*numbers, 0))
    if parts == 1:
        return Stages([writing])
    # Nothing comes after the last part, so its total is not needed.
    totals = Stage(code, (blocks, parts - 1), (_THREADS,), (*numbers, 1))
    return Stages([totals, writing], lines * (parts - 1) * _LARGEST_ACCUMULATOR)
