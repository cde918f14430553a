"""A recording as a Chrome trace, with a track of layers beside each thread's track of events."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from oarlock.executor.profiler.events import Event
from oarlock.executor.profiler.kernel_totals import as_ranges, format_shapes, phase_of
from oarlock.graph.layer_paths import common_path, format_path, layer_path


def chrome_trace(threads: Sequence[Sequence[Event]]) -> dict[str, Any]:
    origin = min((events[0].start for events in threads if events), default=0)

    def span(name: str, kind: str, track: int, start: float, end: float, details: object) -> dict[str, Any]:
        times = {"ts": 1e6 * (start - origin), "dur": 1e6 * (end - start)}
        return {
            "name": name,
            "cat": kind,
            "ph": "X",
            "pid": os.getpid(),
            "tid": track,
            **times,
            "args": details,
        }

    spans = []
    for thread, top in enumerate(threads):
        events = [event for each in top for event in each.walk()]
        spans += [span(each.name, each.kind, thread, each.start, each.end, _details(each)) for each in events]
        if layers := sorted(_layer_spans(events), key=lambda each: (each[1], len(each[0]))):
            track = len(threads) + thread
            title = {"name": f"layers of thread {thread}"}
            spans.append({"name": "thread_name", "ph": "M", "pid": os.getpid(), "tid": track, "args": title})
            for (phase, *path), start, end in layers:
                details = {"layer": format_path(path), "phase": phase}
                spans.append(span(format_path(path) or phase, "layer", track, start, end, details))
    return {"traceEvents": spans, "displayTimeUnit": "ms"}


def _details(event: Event) -> dict[str, Any]:
    details = {"instance": event.instance, "source": event.source, "device_ms": 1000 * event.device_seconds}
    if (work := event.work) is not None:
        cost = work.cost()
        details |= {
            "layer": work.main.layer or format_path(layer_path(work.main)),
            "phase": phase_of(work.main),
            "shapes": format_shapes(as_ranges(cost.shapes)),
            "flops": cost.flops,
            "bytes": cost.bytes,
        }
    return {name: value for name, value in details.items() if value}


def _layer_spans(events: Iterable[Event]) -> Iterator[tuple[tuple[str, ...], float, float]]:
    """Each layer's span covers consecutive kernels of one run. Its path begins with the phase."""
    kernels = [(event, event.work.main) for event in events if event.work is not None]
    if not any(layer_path(node) for _, node in kernels):
        return
    # The path of the kernel before, with the time at which each of its levels began.
    path: tuple[str, ...] = ()
    starts: list[float] = []
    end, run = 0.0, 0
    for event, node in kernels:
        following = (phase_of(node), *layer_path(node))
        shared = len(common_path([path, following])) if event.run == run else 0
        yield from ((path[: depth + 1], starts[depth], end) for depth in range(shared, len(path)))
        starts[shared:] = [event.start] * (len(following) - shared)
        path, end, run = following, event.end, event.run
    yield from ((path[: depth + 1], start, end) for depth, start in enumerate(starts))
