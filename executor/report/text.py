"""A plan as text. It is plain ASCII, apart from the user's names, so that it survives being pasted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from oarlock.executor.dataflow import Node, Transform, Value
from oarlock.executor.report.memory import arena_bytes, peak_memory
from oarlock.executor.report.summary import KernelSummary, NodeSummary, PlanSummary, SegmentSummary
from oarlock.executor.report.wording import (
    abridged,
    counted,
    format_bytes,
    format_sources,
    format_tensor_bytes,
    plural,
    reader_of,
)
from oarlock.executor.report.writes import replaced_state, segment_writes
from oarlock.graph.ir.views import Buffer
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import is_static

# A longer cell does not widen its column: the rest of its row goes on the next line.
_WIDEST_COLUMN = 48

# The cells of a row are aligned with those of the others. The last one may be of any length.
_Row = Sequence[str]


def plan_title(summary: PlanSummary) -> str:
    return f"plan for {summary.plan.flow.place}, {'compiled' if summary.plan.compiled else 'reference'} mode"


def plan_text(summary: PlanSummary) -> str:
    plan = summary.plan
    numbered = [item for each in summary.with_blocks() for item in each.numbers().items()]
    fallbacks = [
        (number, node.type, format_sources([node.source]), node.fallback_reason)
        for node, number in numbered
        if node.fallback_reason
    ]
    uncompiled = set(plan.uncompiled)
    on_reference_kernels = [
        (number, node.type, format_sources([node.source]), str(node.uncompiled_reason))
        for node, number in numbered
        if node in uncompiled
    ]
    sections: dict[str, Iterable[_Row]] = {
        "steps": _steps(summary, ""),
        "transforms": sorted(_transforms(summary), key=_in_running_order),
        "transforms avoided": _avoided(summary),
        "CPU fallbacks": fallbacks,
        **({"not compiled": on_reference_kernels} if plan.compiled else {}),
        "peak memory": _memory(summary),
    }
    lines = [plan_title(summary), *_table(_interface(summary))]
    was_empty = False
    for heading, rows in sections.items():
        table = _table(rows)
        lines += [""] * (bool(table) or not was_empty) + [f"{heading}:{' none' * (not table)}", *table]
        was_empty = not table
    return "\n".join(lines)


def _table(rows: Iterable[_Row]) -> list[str]:
    rows = list(rows)
    widths: dict[int, int] = {}
    for row in rows:
        for column, cell in enumerate(row[:-1]):
            if len(cell) <= _WIDEST_COLUMN:
                widths[column] = max(widths.get(column, 0), len(cell))
    lines = []
    for row in rows:
        line, edge = "", 0
        for column, cell in enumerate(row):
            if len(line) > edge:
                lines.append(line)
                line = ""
            line = f"{line:{edge}}  {cell}"
            edge += 2 + widths.get(column, 0)
        lines.append(line.rstrip())
    return lines


def _typed(summary: PlanSummary, values: Iterable[Value]) -> Iterator[str]:
    return (f"{value.variable}: {summary.symbols.meta(value.meta)}" for value in values)


def _interface(summary: PlanSummary) -> Iterator[_Row]:
    flow = summary.plan.flow
    for heading, values in (("feed", flow.feeds.values()), ("fetch", flow.fetches)):
        yield from ((heading, each) for each in _typed(summary, values))
    if names := {**flow.state, **flow.writes}:
        yield "state", f"{plural(len(names), 'variable')}, {len(flow.writes):,} written"
        yield from (("", f"  {heading}: {listed}") for heading, listed in replaced_state(summary.plan))
    if rewrites := sum((each.plan.flow.rewrites for each in summary.with_blocks()), Counter[str]()):
        yield "rules", counted(rewrites.elements())


def _steps(summary: PlanSummary, indent: str) -> Iterator[_Row]:
    for step in summary.steps:
        if isinstance(step, SegmentSummary):
            yield from _segment(summary, step, indent)
        else:
            yield from _node(summary, step, indent)


def _node(summary: PlanSummary, step: NodeSummary, indent: str) -> Iterator[_Row]:
    node = step.node
    if (transform := summary.transforms.get(node)) and transform.kind == "place":
        yield step.number, f"{indent}copy {transform.var}, {transform.source} -> {transform.target}"
        return
    results = abridged(_typed(summary, node.outputs), most=2)
    name = node.type + _why_on_host(summary, [node])
    yield step.number, indent + name, str(node.key or node.place), format_sources([node.source]), results
    if step.blocks and node.uncompiled_reason:
        yield "", f"{indent}  driven by the host, since {node.uncompiled_reason}"
    for name, block in step.blocks.items():
        yield "", f"{indent}  {name}:{' no steps' * (not block.steps)}"
        yield from _steps(block, indent + "    ")


def _why_on_host(summary: PlanSummary, nodes: list[Node]) -> str:
    if any(node.fallback_reason for node in nodes):
        return " (CPU fallback)"
    is_guarded = not summary.plan.flow.place.is_host and any(node.device == "cpu" for node in nodes)
    return " (device_guard)" * is_guarded


def _segment(summary: PlanSummary, step: SegmentSummary, indent: str) -> Iterator[_Row]:
    segment, symbols = step.segment, summary.symbols
    counts = f"{plural(len(segment.nodes), 'op')} in {plural(len(step.all_kernels()), 'kernel')}"
    heading = f"segment on {segment.place}: {counts}"
    arena = arena_bytes(step, symbols)
    yield step.number, indent + heading + (f", arena {format_bytes(arena)}" if arena != 0 else "")
    in_place = {each.result for each in step.specialization.window_writes if each.why_copied is None}
    yield from _kernels(summary, step.kernels, in_place, indent + "  ")
    computed = {node for each in step.all_kernels() for node in each.kernel.nodes}
    inlined = {node for each in step.all_kernels() for node in each.kernel.constants}
    rest = [node for node in segment.nodes if node not in computed]
    notes = {
        "worked out on the host, once for each set of shapes": counted(
            node.type for node in rest if node.at_bind
        ),
        "inlined constants": counted(node.type for node in rest if node in inlined and not node.at_bind),
        "need no kernel": counted(node.type for node in rest if node not in inlined and not node.at_bind),
        **dict(segment_writes(step, symbols)),
    }
    yield from (("", f"{indent}  {heading}: {listed}") for heading, listed in notes.items() if listed)


def _kernels(
    summary: PlanSummary, kernels: Iterable[KernelSummary], in_place: set[Buffer], indent: str
) -> Iterator[_Row]:
    for number, name, key, kernel, bodies in kernels:
        # A call's own result is not listed if a fused epilogue consumes it.
        written = dict.fromkeys(kernel.writes[1:] if kernel.call and kernel.nest else kernel.writes)
        results = counted(
            "a window of " * (each in in_place)
            + str(summary.symbols.meta(TensorMeta(each.shape, each.dtype)))
            for each in written
        )
        sources = format_sources(node.source for node in kernel.nodes)
        yield number, f"{indent}{name}{_why_on_host(summary, kernel.nodes)}", key, sources, results
        for block, inner in bodies:
            yield "", f"{indent}  {block}:{' no kernels' * (not inner)}"
            yield from _kernels(summary, inner, in_place, indent + "    ")


def _change(summary: PlanSummary, transform: Transform) -> tuple[str, str, str]:
    size = format_tensor_bytes(summary.symbols.meta(transform.meta))
    return transform.var, f"{transform.kind} {transform.source} -> {transform.target}", size


def _transforms(summary: PlanSummary) -> Iterator[_Row]:
    for each in summary.with_blocks():
        numbers = each.numbers()
        steps = {id(transform): numbers.get(node, "") for node, transform in each.transforms.items()}
        for transform in each.plan.flow.transforms:
            cause = f"for {reader_of(transform)}: {transform.reason}"
            yield steps.get(id(transform), ""), *_change(summary, transform), cause


def _in_running_order(row: _Row) -> list[int]:
    return [int(part) for part in row[0].split(".") if part]


def _avoided(summary: PlanSummary) -> Iterator[_Row]:
    """Readers that avoid the same transform for the same reason share a row."""
    readers: dict[tuple[tuple[str, str, str], str], list[str]] = {}
    for transform in summary.plan.avoided:
        readers.setdefault((_change(summary, transform), transform.reason), []).append(reader_of(transform))
    for (change, reason), names in readers.items():
        yield *change, f"for {counted(names)}: {reason}"


def _memory(summary: PlanSummary) -> Iterator[_Row]:
    memories = peak_memory(summary)
    for place, memory in memories.items():
        total = (
            format_bytes(memory.peak)
            if isinstance(memory.peak, int)
            else f"about {format_bytes(memory.peak)}"
        )
        parts = {name: size for name, size in memory._asdict().items() if size != 0}
        if len(parts) == 1:
            yield str(place), f"{total}, all {next(iter(parts))}"
        else:
            yield str(place), total
            yield from (("", f"  {name:6}  {format_bytes(size)}") for name, size in parts.items())
    if not is_static(memory.peak for memory in memories.values()):
        yield ("(x.0 is axis 0 of x; pass shapes= to see numbers)",)
