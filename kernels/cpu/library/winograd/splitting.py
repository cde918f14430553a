"""The native code that chooses a Winograd kernel's grid of tasks at each bind."""

import math
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import FLOAT64
from oarlock.kernels.cpu.codegen.arguments import Word, load_fields
from oarlock.kernels.cpu.codegen.builder import Function, Module, Variable
from oarlock.kernels.cpu.library.winograd.choice import TILE_PRICE
from oarlock.kernels.cpu.runtime.tasks import (
    Axis,
    Header,
    LaunchWords,
    divided_up,
    greatest_common_divisor,
    set_grid,
    task_count,
)

# How much later than the others the slowest thread finishes, as a share of one task.
_UNEVENNESS = 0.1


class Hints(NamedTuple, Generic[Word]):
    members: Word
    rows: Word
    # How many rows of the matmuls each row of the grid holds.
    row_size: Word
    # In rows of the matmuls, what it costs a task to transform their right operands.
    panel_price: Word
    columns: Word
    granule: Word
    cycles: Word


def write_split() -> Module:
    """Tasks that share rows or columns repeat their transforms, so it looks for the least estimated time."""
    function = Function(module := Module(), "kernel", 3)
    hints, launch = load_fields(function.parameters[0], Hints), function.parameters[1]
    header = load_fields(function.parameters[2], Header)
    threads, cycles = header.threads, load_fields(launch, LaunchWords).cycles
    most, granules = (
        task_count(hints.cycles.astype(FLOAT64), threads),
        divided_up(hints.columns, hints.granule),
    )
    count, least = Variable(most.at_most(threads)), Variable(function.constant(math.inf, FLOAT64))
    best = [Variable(function.word(1)) for _ in range(3)]
    with function.forever() as leave:
        member_parts = greatest_common_divisor(count.value, hints.members)
        rest = count.value / member_parts
        with function.loop(1, rest.at_most(granules) + 1) as column_parts:
            row_parts = (rest / column_parts).at_most(hints.rows).at_least(1)
            rows = divided_up(hints.rows, row_parts) * hints.row_size + hints.panel_price
            columns = divided_up(granules, column_parts) * hints.granule + TILE_PRICE
            rounds = divided_up(member_parts * row_parts * column_parts, threads).astype(FLOAT64)
            cost = (rounds + _UNEVENNESS) * (hints.members / member_parts * rows * columns).astype(FLOAT64)
            with function.when(cost < least.value):
                least.value = cost
                for variable, parts in zip(best, (member_parts, row_parts, column_parts), strict=True):
                    variable.value = parts
        # Tasks this long would be run in pieces, which are cut less well.
        least.value = (cycles / count.value > header.most_cycles_for_a_call).select(math.inf, least.value)
        count.value *= 2
        leave.when(count.value > most)
    set_grid(
        launch,
        Axis(hints.members, best[0].value, 1),
        Axis(hints.rows, best[1].value, 1),
        Axis(hints.columns, best[2].value, hints.granule),
    )
    function.finish()
    return module
