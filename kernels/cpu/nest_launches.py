"""The launches of a loop nest that runs on its own, and how each bind shares its work among the threads."""

import functools
from typing import Generic, NamedTuple

from oarlock.graph.dtypes import FLOAT64
from oarlock.graph.sizes import product
from oarlock.kernels.compiler import LoopNest
from oarlock.kernels.cpu.codegen import loop_nest, nest_form
from oarlock.kernels.cpu.codegen.arguments import Word, float_words, load_fields, store_fields
from oarlock.kernels.cpu.codegen.builder import Function, Module
from oarlock.kernels.cpu.codegen.jit import Code, compile_once
from oarlock.kernels.cpu.codegen.loop_nest import Parts
from oarlock.kernels.cpu.codegen.nest_form import Form
from oarlock.kernels.cpu.codegen.target import CACHE_LINE, Target
from oarlock.kernels.cpu.runtime.tasks import (
    LAUNCH_BYTES,
    Axis,
    Header,
    Launch,
    LaunchWords,
    divided_up,
    greatest_common_divisor,
    load_grid,
    set_grid,
    task_count,
)

# This bounds the shared memory for the partial results of a reduction.
_MOST_PARTS = 1024
# A task of a tiled nest needs enough rows to use whole cache lines of what it transposes.
_TILED_ROW_MULTIPLE = 32


class _Hints(NamedTuple, Generic[Word]):
    rows: Word
    columns: Word
    elements: Word
    # A float64.
    cycles_per_element: Word
    row_multiple: Word
    column_multiple: Word
    is_scatter: Word
    can_cut_columns: Word
    # The first reduced axis, if the reduction can be cut into parts along it. Otherwise its size is 0.
    reduced_size: Word
    reduced_multiple: Word
    part_bytes: Word


def nest_launches(
    nest: LoopNest, form: Form, kernel: int, checks_before: int, target: Target
) -> list[Launch]:
    """One launch, and for a reduction that can be cut into parts a second, which merges their results."""
    last = len(nest.shape) - 1
    # Tasks that share a row cut it on whole vectors and whole cache lines.
    written = (nest.accesses[store.access].buffer for store in nest.stores)
    reduced = nest.reduced.index(True) if form.can_split else last
    hints = _Hints(
        rows=product(nest.shape[axis] for axis in nest.axes(reduced=False) if axis != last),
        columns=1 if nest.reduced[-1] else nest.shape[-1],
        elements=product(nest.shape),
        cycles_per_element=float_words([nest_form.cycles_per_element(nest)])[0],
        row_multiple=_TILED_ROW_MULTIPLE if form.tiling else 1,
        column_multiple=max(form.lanes, *(CACHE_LINE // each.dtype.itemsize for each in written if each)),
        is_scatter=int(any(store.offset is not None for store in nest.stores)),
        can_cut_columns=int(not nest.reduced[-1] and not nest_form.columns_collide(nest)),
        reduced_size=nest.shape[reduced] if form.can_split else 0,
        reduced_multiple=form.lanes if reduced == last else 1,
        part_bytes=loop_nest.part_bytes(nest),
    )
    code, arguments = _code(target), loop_nest.arguments(nest, checks_before)
    splits = ["split_nest", "split_merge"] if form.can_split else ["split_nest"]
    takes_any_order = form.tiling is not None
    return [Launch(kernel, arguments, code.address(each), hints, takes_any_order) for each in splits]


@functools.cache
def _code(target: Target) -> Code:
    return compile_once("split_nest", target, _write_module)


def _write_module() -> Module:
    module = Module()
    _write_split_nest(Function(module, "split_nest", 3))
    _write_split_merge(Function(module, "split_merge", 3))
    return module


def _write_split_nest(function: Function) -> None:
    hints, launch, header = map(load_fields, function.parameters, (_Hints, LaunchWords, Header))
    address, threads, rows, columns = function.parameters[1], header.threads, hints.rows, hints.columns
    tasks = task_count(hints.elements.astype(FLOAT64) * hints.cycles_per_element.view(FLOAT64), threads)

    # A long reduction with few results has no rows to cut into short calls, so it gets more parts.
    parts = tasks.at_least((launch.cycles / header.most_cycles_for_a_call).at_most(_MOST_PARTS))
    with function.when((parts > 1) & (hints.reduced_size >= tasks)):
        reduced = Axis(hints.reduced_size, parts, hints.reduced_multiple)
        parts = set_grid(address, reduced, Axis(rows, 1, 1), Axis(columns, 1, 1))[0].parts
        store_fields(launch.arguments, Parts, is_part=(parts > 1).select(1, 0))
        store_fields(address, LaunchWords, shared_bytes=parts * hints.part_bytes)
        function.finish()

    multiple, can_cut_columns = hints.column_multiple, hints.can_cut_columns > 0
    row_blocks = divided_up(rows, hints.row_multiple)
    by_rows = (row_blocks >= 8 * tasks) | ~can_cut_columns | (columns < tasks * multiple)
    row_parts = by_rows.select(tasks, greatest_common_divisor(row_blocks, tasks))
    # The rows of a scatter may add to the same elements, so only its columns are cut, on cache lines.
    is_scatter = hints.is_scatter > 0
    scatter_parts = (can_cut_columns & (columns % multiple).equals(0)).select(tasks.at_most(threads), 1)
    column_parts = is_scatter.select(scatter_parts, tasks / row_parts)
    set_grid(
        address,
        rows=Axis(rows, is_scatter.select(1, row_parts), hints.row_multiple),
        columns=Axis(columns, column_parts, multiple),
    )
    function.finish()


def _write_split_merge(function: Function) -> None:
    """It has one task if the launch before it was cut into parts, and otherwise none."""
    address = function.parameters[1]
    reduced, rows, columns = load_grid(address - LAUNCH_BYTES)
    store_fields(load_fields(address, LaunchWords).arguments, Parts, merged=reduced.parts)
    set_grid(
        address,
        Axis((reduced.parts > 1).select(1, 0), 1, 1),
        Axis(rows.extent, 1, 1),
        Axis(columns.extent, 1, 1),
    )
    function.finish()
