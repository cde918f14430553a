"""Sums each kernel's events over all its calls, for the tables by layer and by kernel."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from oarlock.executor.dataflow import Node
from oarlock.executor.profiler.events import Event
from oarlock.graph.layer_paths import LayerPath, layer_path
from oarlock.graph.support.locks import cached_property

# For each of an op's inputs, the least and the greatest size of each axis.
ShapeRanges: TypeAlias = tuple[tuple[tuple[int, int], ...], ...]
PHASES = ("forward", "backward", "update")


@dataclass(eq=False)
class KernelTotal:
    """`time` is in ms. It is only that of the launches if the kernel ran on a device that was not timed."""

    name: str
    main: Node
    shapes: ShapeRanges
    # Those of all its ops, of which the main op's is the first.
    paths: list[LayerPath] = field(default_factory=list)
    call_times: list[float] = field(default_factory=list)
    time: float = 0
    flops: int = 0
    bytes: int = 0
    is_launch_time: bool = False

    @property
    def calls(self) -> int:
        return len(self.call_times)

    @cached_property
    def usual_time(self) -> float:
        """The time if each call were the median one, which a few stalls do not change."""
        return self.calls * sorted(self.call_times)[(self.calls - 1) // 2]

    @property
    def phase(self) -> str:
        return phase_of(self.main)


def phase_of(node: Node) -> str:
    return {"backward": "backward", "optimize": "update"}.get(node.role, "forward")


def kernel_totals(events: Iterable[Event]) -> list[KernelTotal]:
    """In the order of their first calls. A kernel has one total whatever sizes it ran at."""
    totals: dict[object, KernelTotal] = {}
    for event in events:
        if (work := event.work) is None:
            continue
        cost = work.cost()
        if (total := totals.get(key := (work.main, work.name, *map(len, cost.shapes)))) is None:
            paths = list(dict.fromkeys(map(layer_path, [work.main, *work.nodes])))
            total = totals[key] = KernelTotal(work.name, work.main, as_ranges(cost.shapes), paths)
        total.shapes = tuple(
            tuple((min(low, size), max(high, size)) for (low, high), size in zip(ranges, shape, strict=True))
            for ranges, shape in zip(total.shapes, cost.shapes, strict=True)
        )
        total.call_times.append(time := 1000 * event.own_seconds)
        total.time += time
        total.flops += cost.flops
        total.bytes += cost.bytes
        total.is_launch_time |= event.timer is None and not work.main.place.is_host
    return list(totals.values())


def as_ranges(shapes: Iterable[Iterable[int]]) -> ShapeRanges:
    return tuple(tuple((size, size) for size in shape) for shape in shapes)


def format_shapes(shapes: ShapeRanges) -> str:
    """As in `[1, 16..128, 384] [384, 1536]`."""
    return " ".join(
        f"[{', '.join(str(low) if low == high else f'{low}..{high}' for low, high in shape)}]"
        for shape in shapes
    )


def rates(totals: Iterable[KernelTotal]) -> tuple[float | None, float | None]:
    """FLOPs and bytes a second. They are unknown if any of the times is only that of a launch."""
    listed = list(totals)
    seconds = sum(each.time for each in listed) / 1000
    if not seconds or any(each.is_launch_time for each in listed):
        return None, None
    return sum(each.flops for each in listed) / seconds, sum(each.bytes for each in listed) / seconds
