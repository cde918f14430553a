"""Copying a block of the right operand into panels."""

from oarlock.graph.dtypes import DType
from oarlock.kernels.cpu.builder import Function, Module, Value


def write_packing(dtype: DType, lanes: int) -> Module:
    """Copies [length, width] into panels of [length, panel_width], with zeros past the last column."""
    module = Module()
    function = Function(module, "kernel", 7)
    packed, source, depth_step, column_step, length, width, panel_width = function.parameters
    size, row_bytes = dtype.itemsize, panel_width * dtype.itemsize

    def first_row(column: Value) -> Value:
        within = column % panel_width
        return packed + ((column - within) * length + within) * size

    whole, padded_width = width & -lanes, (width + panel_width - 1) / panel_width * panel_width
    with function.loop(whole, padded_width, lanes) as column:
        first = first_row(column)
        with function.loop(0, length) as step:
            function.store(first + step * row_bytes, function.constant(0, dtype, lanes))
    for is_row_major in function.either(column_step.equals(size)):
        if is_row_major:
            # A few rows at a time, so that both sides are walked in whole cache lines.
            with function.loop(0, length, 8) as top, function.loop(0, width, panel_width) as left:
                corner = packed + left * length * size
                with function.loop(0, (width - left).at_most(panel_width), lanes) as within:
                    origin, first, rest = (
                        source + (left + within) * size,
                        corner + within * size,
                        width - left - within,
                    )
                    for is_full in function.either(rest >= lanes):
                        mask = None if is_full else function.first_lanes(rest, lanes)
                        with function.loop(top, (top + 8).at_most(length)) as step:
                            function.prefetch(origin + (step + 16) * depth_step)
                            function.store(
                                first + step * row_bytes,
                                function.load(origin + step * depth_step, dtype, lanes, mask),
                            )
            continue
        side = min(lanes, 8)
        # Squares of a transposed operand are turned in registers, and what is left goes element by element.
        turned_steps, turned_columns = depth_step.equals(size).choose(length & -side, 0), width & -side
        with function.loop(0, turned_columns, side) as column:
            first = first_row(column)
            with function.loop(0, turned_steps, side) as step:
                corner = source + column * column_step + step * size
                square = [function.load(corner + column_step * index, dtype, side) for index in range(side)]
                for index, vector in enumerate(_transposed(square)):
                    function.store(first + (step + index) * row_bytes, vector)
        with function.loop(0, width) as column:
            first, origin = first_row(column), source + column * column_step
            with function.loop((column < turned_columns).choose(turned_steps, 0), length) as step:
                function.store(first + step * row_bytes, function.load(origin + step * depth_step, dtype))
    function.finish()
    return module


def _transposed(square: list[Value]) -> list[Value]:
    """Swaps each bit of the row's number with the same bit of the lane's."""
    side = len(square)
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        low = [side + (lane ^ bit) if lane & bit else lane for lane in range(side)]
        high = [side + lane if lane & bit else lane | bit for lane in range(side)]
        square = [
            square[row & ~bit].shuffle(high if row & bit else low, square[row | bit]) for row in range(side)
        ]
    return square
