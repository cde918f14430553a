"""Which of a plan's writes are made in place, and why the others copy."""

from collections import defaultdict
from collections.abc import Iterator

from oarlock.executor.compiler.in_place import WindowWrite
from oarlock.executor.planner.passes.schedule import is_copy
from oarlock.executor.planner.plan import Plan
from oarlock.executor.report.summary import SegmentSummary
from oarlock.executor.report.symbols import Symbols
from oarlock.executor.report.wording import abridged, counted, format_bytes, format_sources
from oarlock.graph.sizes import is_static
from oarlock.kernels.arena import bytes_of


def segment_writes(step: SegmentSummary, symbols: Symbols) -> Iterator[tuple[str, str]]:
    """Headings, each with the window writes or the state that it applies to."""
    routine = step.specialization.main
    windows: dict[str | None, list[WindowWrite]] = defaultdict(list)
    for write in step.specialization.window_writes:
        windows[write.why_copied].append(write)
    for why, writes in windows.items():
        nodes = [each.node for each in writes]
        ops = f"{counted(node.type for node in nodes)} {format_sources(node.source for node in nodes)}"
        if why is None:
            yield "windows written in place", ops
        else:
            copied = format_bytes(symbols(sum(bytes_of(each.result) for each in writes)))
            yield f"windows written to a copy ({copied}), since {why}", ops

    written_back = {step.specialization.values[old]: why for old, why in routine.written_back.items()}
    state: dict[str | None, list[str]] = defaultdict(list)
    for name, (old, _) in step.segment.updates.items():
        state[written_back.get(old)].append(name)
    for why, names in state.items():
        heading = f"updated by a copy from the arena, since {why}" if why else "updated in place"
        yield heading, abridged(names)


def replaced_state(plan: Plan) -> Iterator[tuple[str, str]]:
    """Headings, each with the state that a compiled plan reads and then gives a new array for that reason."""
    flow = plan.flow
    updated = {name for segment in plan.segments for name in segment.updates}
    leaving = {*flow.fetches, *flow.writes.values()}
    for node in flow.nodes:
        if is_copy(node) and node.outputs[0] in flow.fetches:
            leaving.update(node.inputs["X"])
    names: dict[str, list[str]] = defaultdict(list)
    for name, new in flow.writes.items():
        if not plan.compiled or name in updated or (old := flow.state.get(name)) is None:
            continue
        if not is_static(old.meta.shape) or old.meta.shape != new.meta.shape:
            names["its shape may change"].append(name)
        elif old in leaving:
            names["the old value is fetched or kept"].append(name)
        else:
            names[f"the last step is not a segment on {flow.place} that computes it"].append(name)
    return ((f"given a new array, since {why}", abridged(each)) for why, each in names.items())
