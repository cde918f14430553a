"""An epilogue that sums the columns of a call's result, as a bias's gradient or a batch norm's statistics do.

A call hands its epilogue a few rows at a time, on many threads. So the nest is split in two. The epilogue
proper stores the elements, and adds to its task's partial sums, which are float64. A second launch adds up
those of all tasks in order, and does the work that follows the sums.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from oarlock.graph.dtypes import FLOAT64
from oarlock.kernels.compiler import REDUCTIONS, Access, Instruction, LoopNest, Store
from oarlock.kernels.cpu.codegen import loop_nest
from oarlock.kernels.cpu.codegen.arguments import PARTIAL_SUMS, WORD, Words, load_fields
from oarlock.kernels.cpu.codegen.builder import Function, Module
from oarlock.kernels.cpu.codegen.jit import Code, compile_once
from oarlock.kernels.cpu.codegen.nest_form import Form, form_of
from oarlock.kernels.cpu.codegen.target import Target
from oarlock.kernels.cpu.runtime.tasks import (
    LAUNCH_BYTES,
    Axis,
    Header,
    Launch,
    LaunchWords,
    set_grid,
    task_count,
)

# It stands for the number of tasks until a bind, so that no form is chosen that suits only a few.
_MANY_TASKS = 1024


class ColumnSums(NamedTuple):
    epilogue: LoopNest
    # It reduces [tasks, columns]. Each bind fills in the number of tasks.
    totals: LoopNest
    partial_bytes: int


def split_column_sums(nest: LoopNest) -> ColumnSums:
    """`nest` reduces all its axes but the last."""
    sums = [number for number, each in enumerate(nest.instructions) if each.kind in REDUCTIONS]
    for_elements = [store for store in nest.stores if store.per_element]
    epilogue = _pruned(nest, for_elements, sums)

    columns, multiple = nest.shape[-1], loop_nest.PARTIAL_COLUMN_MULTIPLE
    assert isinstance(columns, int)
    # A task's partial sums are [sums, columns], with each row padded to whole vectors.
    row_words = -(-columns // multiple) * multiple
    accesses = [each._replace(strides=(0, each.strides[-1])) for each in nest.accesses]
    instructions: list[Instruction] = []
    numbers: dict[int, int] = {}

    def append(instruction: Instruction) -> int:
        instructions.append(instruction)
        return len(instructions) - 1

    for number, each in enumerate(nest.instructions):
        if number in sums:
            accesses.append(Access(PARTIAL_SUMS, (len(sums) * row_words, 1), sums.index(number) * row_words))
            partial = append(Instruction("load", FLOAT64, detail=len(accesses) - 1))
            numbers[number] = append(Instruction("sum", each.dtype, (partial,)))
        else:
            numbers[number] = append(each._replace(operands=tuple(numbers[n] for n in each.operands)))
    stores = [each._replace(value=numbers[each.value]) for each in nest.stores if not each.per_element]
    totals = replace(
        nest,
        shape=(_MANY_TASKS, nest.shape[-1]),
        reduced=(True, False),
        accesses=accesses,
        instructions=tuple(instructions),
    )
    return ColumnSums(epilogue, _pruned(totals, stores), len(sums) * row_words * WORD)


def _pruned(nest: LoopNest, stores: Sequence[Store], roots: Sequence[int] = ()) -> LoopNest:
    """The nest with only those stores, which are no scatters, and with what they and `roots` need."""
    needed = {*roots, *(each.value for each in stores)}
    for number in reversed(range(len(nest.instructions))):
        if number in needed:
            needed.update(nest.instructions[number].operands)
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    accesses: dict[int, int] = {}
    instructions = []
    for each in (nest.instructions[old] for old in numbers):
        has_access = each.kind in ("load", "gather", "position")
        detail = accesses.setdefault(each.detail, len(accesses)) if has_access else each.detail
        instructions.append(each._replace(operands=tuple(numbers[n] for n in each.operands), detail=detail))
    kept = tuple(
        each._replace(access=accesses.setdefault(each.access, len(accesses)), value=numbers[each.value])
        for each in stores
    )
    used = [nest.accesses[old] for old in accesses]
    return replace(nest, accesses=used, instructions=tuple(instructions), stores=kept)


def totals_form(totals: LoopNest, target: Target) -> Form:
    """The partial sums are few, so the plainest code serves."""
    return form_of(totals, target, is_epilogue=False)._replace(can_split=False, has_row_blocks=False)


def totals_launch(totals: LoopNest, kernel: int, checks_before: int, target: Target) -> Launch:
    """It must come directly after the call's launch."""
    arguments = loop_nest.arguments(totals, checks_before)
    return Launch(kernel, arguments, _split_code(target).address(), [totals.shape[-1]])


@functools.cache
def _split_code(target: Target) -> Code:
    return compile_once("split_totals", target, _write_split)


def _write_split() -> Module:
    function = Function(module := Module(), "kernel", 3)
    hints, launch, header = function.parameters
    (columns,), call = Words(hints).take(1), load_fields(launch - LAUNCH_BYTES, LaunchWords)
    function.store(load_fields(launch, LaunchWords).arguments + loop_nest.SHAPE_OFFSET, call.tasks)
    cycles = (call.tasks * call.partial_bytes / WORD).astype(FLOAT64)
    count = task_count(cycles, load_fields(header, Header).threads)
    set_grid(launch, columns=Axis(columns, count, loop_nest.PARTIAL_COLUMN_MULTIPLE))
    function.finish()
    return module
