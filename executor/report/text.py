"""A plan as text. It is plain ASCII, apart from the user's names, so that it survives being pasted."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from oarlock.executor.dataflow import Node, Transform
from oarlock.executor.report.folding import FEW_ROWS, grouped, merged, without_numbers
from oarlock.executor.report.memory_text import MemoryText
from oarlock.executor.report.steps_text import StepsText
from oarlock.executor.report.summary import PlanSummary
from oarlock.executor.report.table import Row, table
from oarlock.executor.report.wording import (
    counted,
    format_sources,
    format_tensor_bytes,
    layer_name,
    plural,
    reader_of,
)
from oarlock.executor.report.writes import replaced_state
from oarlock.graph.dtypes import FLOAT32
from oarlock.graph.layer_paths import without_indices

# Even after folding, a list is cut off at this many rows.
_MOST_ROWS = 40


class _Item(NamedTuple):
    """A row of a list. Rows are folded if they differ only in `where` and in the numbers of their names."""

    where: tuple[str, ...]
    name: str
    layer: str
    facts: tuple[str, ...]


def plan_title(summary: PlanSummary) -> str:
    return f"plan for {summary.plan.flow.place}, {'compiled' if summary.plan.compiled else 'reference'} mode"


def plan_text(summary: PlanSummary, expand: bool = False) -> str:
    plan, lists = summary.plan, _Lists(expand)
    numbered = [item for each in summary.with_blocks() for item in each.numbers().items()]
    uncompiled = set(plan.uncompiled)
    fallbacks = _ops((node, number, node.fallback_reason) for node, number in numbered)
    on_reference_kernels = _ops(
        (node, number, node.uncompiled_reason) for node, number in numbered if node in uncompiled
    )
    steps, memory = StepsText(summary, expand), MemoryText(summary, expand)
    sections = {
        "steps": steps.rows,
        "transforms": lists.rows(sorted(_transforms(summary), key=_in_running_order)),
        "transforms avoided": lists.rows(_avoided(summary)),
        "CPU fallbacks": lists.rows(fallbacks),
        **({"not compiled": lists.rows(on_reference_kernels)} if plan.compiled else {}),
        "peak memory": memory.rows,
    }
    lines = [plan_title(summary), *table(_interface(summary, lists))]
    was_empty = False
    for heading, rows in sections.items():
        lines += [""] * (bool(rows) or not was_empty) + [f"{heading}:{' none' * (not rows)}", *table(rows)]
        was_empty = not rows
    definitions = summary.symbols.definitions("\n".join(lines))
    if sizes := lists.cut([(f"{name} = {meaning}",) for name, meaning in definitions.items()]):
        lines += ["", "sizes:", *table(sizes)]
    if steps.is_folded or memory.is_folded or lists.is_folded:
        lines += ["", f"(repeats are printed once; {summary.hints.expand} lists everything)"]
    return "\n".join(lines)


class _Lists:
    """Shortens the long lists of a report. `is_folded` tells whether there was one."""

    def __init__(self, expand: bool) -> None:
        self._expand, self.is_folded = expand, False

    def rows(self, given: Iterable[_Item]) -> list[Row]:
        items = list(given)
        groups = (
            [[each] for each in items]
            if self._expand or len(items) <= FEW_ROWS
            else grouped(items, _identity)
        )
        self.is_folded |= len(groups) < len(items)
        rows: list[Row] = []
        for group in groups:
            name, layer = merged(each.name for each in group), merged(each.layer for each in group)
            times = f"{len(group):,} times" * (len(group) > 1)
            rows.append((*group[0].where[:1], times, name, layer, *group[0].where[1:], *group[0].facts))
        return self.cut(rows)

    def cut(self, rows: list[Row]) -> list[Row]:
        if self._expand or len(rows) <= _MOST_ROWS + 1:
            return rows
        self.is_folded = True
        return [*rows[:_MOST_ROWS], (f"and {plural(len(rows) - _MOST_ROWS, 'more row')}",)]


def _identity(item: _Item) -> tuple[tuple[str, ...], ...]:
    return without_numbers(item.name), without_indices(tuple(item.layer.split("."))), item.facts


def _interface(summary: PlanSummary, lists: _Lists) -> Iterator[Row]:
    flow = summary.plan.flow
    for heading, values in (("feed", flow.feeds.values()), ("fetch", flow.fetches)):
        items = (_Item((), each.variable, "", (str(summary.symbols.meta(each.meta)),)) for each in values)
        for row in lists.rows(items):
            yield heading, f"{row[1]}: {row[-1]}{f' ({row[0]})' * bool(row[0])}" if row[1:] else row[0]
    if names := {**flow.state, **flow.writes}:
        yield "state", f"{plural(len(names), 'variable')}, {len(flow.writes):,} written"
        yield from (("", f"  {heading}: {listed}") for heading, listed in replaced_state(summary.plan))
    if rewrites := sum((each.plan.flow.rewrites for each in summary.with_blocks()), Counter[str]()):
        yield "rules", counted(rewrites.elements())
    nodes = (node for each in summary.with_blocks() for node in each.plan.flow.nodes)
    if flow.precision != FLOAT32 or any(node.wanted_precision for node in nodes):
        yield from (("" if number else "precision", line) for number, line in enumerate(_precision(summary)))


def _precision(summary: PlanSummary) -> Iterator[str]:
    """Which ops multiply in the precision that was asked for, and why the others do not."""
    nodes = (node for each in summary.with_blocks() for node in each.plan.flow.nodes)
    multiplying = [node for node in nodes if node.definition.takes_reduced_precision]
    wanted = (node.wanted_precision.dtype for node in multiplying if node.wanted_precision)
    for dtype in dict.fromkeys(each for each in (summary.plan.flow.precision, *wanted) if each != FLOAT32):
        reduced = counted(
            node.type for node in multiplying if node.precision is not None and node.precision == dtype
        )
        yield f"{dtype} operands for {reduced or 'no op'}"
    kept = (node for node in multiplying if node.float32_reason)
    for group in grouped(kept, lambda node: node.float32_reason):
        yield f"float32 for {counted(node.type for node in group)}: {group[0].float32_reason}"


def _ops(reasons: Iterable[tuple[Node, str, str | None]]) -> Iterator[_Item]:
    for node, number, reason in reasons:
        if reason:
            yield _Item((number, format_sources([node.source])), node.type, layer_name(node), (reason,))


def _change(summary: PlanSummary, transform: Transform) -> tuple[str, str]:
    size = format_tensor_bytes(summary.symbols.meta(transform.meta))
    return f"{transform.kind} {transform.source} -> {transform.target}", size


def _transforms(summary: PlanSummary) -> Iterator[_Item]:
    for each in summary.with_blocks():
        numbers = each.numbers()
        nodes = {id(transform): node for node, transform in each.transforms.items()}
        for transform in each.plan.flow.transforms:
            node = nodes.get(id(transform))
            number, layer = (numbers.get(node, ""), layer_name(node)) if node else ("", "")
            cause = f"for {reader_of(transform)}: {transform.reason}"
            yield _Item((number,), transform.var, layer, (*_change(summary, transform), cause))


def _in_running_order(item: _Item) -> list[int]:
    return [int(part) for part in item.where[0].split(".") if part]


def _avoided(summary: PlanSummary) -> Iterator[_Item]:
    """Readers that avoid the same transform for the same reason share a row."""
    for group in grouped(summary.plan.avoided, lambda each: (each.var, _change(summary, each), each.reason)):
        cause = f"for {counted(map(reader_of, group))}: {group[0].reason}"
        yield _Item((), group[0].var, "", (*_change(summary, group[0]), cause))
