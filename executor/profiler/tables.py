"""A finished profile, as Paddle's table, as tables by layer and by kernel, and as a Chrome trace."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from oarlock.executor.profiler import breakdown_text
from oarlock.executor.profiler.by_kernel import KernelRow, kernel_rows
from oarlock.executor.profiler.by_layer import LayerRow, layer_rows
from oarlock.executor.profiler.chrome_trace import chrome_trace
from oarlock.executor.profiler.events import Event, Recording
from oarlock.executor.profiler.kernel_totals import kernel_totals
from oarlock.graph.layer_paths import LayerPath

STATES = ("CPU", "GPU", "All")
TRACER_OPTIONS = ("Default", "OpDetail", "AllOpDetail")


class Row(NamedTuple):
    """The events of one name beneath one parent. `path` starts at the top level. Times are in ms."""

    thread: int
    path: tuple[str, ...]
    calls: int
    total: float
    cpu: float
    gpu: float
    min: float
    max: float
    ave: float
    ratio: float


SORT_KEYS = ("calls", "total", "max", "min", "ave")


class Profile:
    """What `profiler` measured. Under "All", a time is the host's plus the device's, as in Paddle."""

    def __init__(self, state: str, tracer_option: str) -> None:
        for name, value, allowed in (
            ("state", state, STATES),
            ("tracer_option", tracer_option, TRACER_OPTIONS),
        ):
            if value not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
        self._state, self._tracer_option = state, tracer_option
        self.recording = Recording(times_devices=state != "CPU")

    def _milliseconds(self, event: Event) -> float:
        host = 0 if self._state == "GPU" else event.host_seconds
        return 1000 * (host + event.device_seconds)

    def _shown(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if self._tracer_option == "Default" and event.kind in ("phase", "compute"):
                yield from self._shown(event.children)
            else:
                yield event

    def _name(self, event: Event, parent: tuple[str, ...]) -> str:
        if event.kind in ("phase", "compute") and parent:
            return f"{parent[-1]}/{event.name}"
        separate = self._tracer_option == "AllOpDetail" and event.instance
        return f"{event.name}({event.instance})" if separate else event.name

    def rows(self, sorted_key: str | None = None) -> list[Row]:
        """Each row before those beneath it. Unsorted, they are in the order in which they first finished."""
        check_sorted_key(sorted_key)

        def level(thread: int, events: Iterable[Event], parent: tuple[str, ...], whole: float) -> list[Row]:
            groups: dict[str, list[Event]] = {}
            for event in events:
                groups.setdefault(self._name(event, parent), []).append(event)
            rows = [self._row(thread, (*parent, name), group, whole) for name, group in groups.items()]
            if sorted_key in SORT_KEYS:
                rows.sort(key=lambda row: getattr(row, sorted_key), reverse=True)
            nested = []
            for row in rows:
                children = (child for event in groups[row.path[-1]] for child in event.children)
                nested += [row, *level(thread, self._shown(children), row.path, whole)]
            return nested

        return [
            row
            for thread, events in enumerate(self.recording.threads)
            for row in level(thread, events, (), sum(map(self._milliseconds, events)))
        ]

    def _row(self, thread: int, path: tuple[str, ...], events: Sequence[Event], whole: float) -> Row:
        times = [self._milliseconds(event) for event in events]
        total, calls = sum(times), len(times)
        cpu = 1000 * sum(event.host_seconds for event in events)
        gpu = 1000 * sum(event.device_seconds for event in events)
        return Row(
            thread, path, calls, total, cpu, gpu, min(times), max(times), total / calls, _share(total, whole)
        )

    def _summary(self) -> list[str]:
        """A copy that a kernel makes counts as a copy, and not as computation."""
        top = [event for events in self.recording.threads for event in events]
        events = [each for event in top for each in event.walk()]
        whole = sum(map(self._milliseconds, top))
        computing = sum(
            self._milliseconds(event) - sum(map(self._milliseconds, event.children))
            for event in events
            if event.kind in ("compute", "fused")
        )
        copies: dict[str, list[float]] = {}
        for event in events:
            if event.kind == "copy":
                copies.setdefault(event.name, []).append(self._milliseconds(event))
        parts = {"Computation": computing, "Overhead, with copies": whole - computing}
        parts |= {f"{len(times)} x {name}": sum(times) for name, times in copies.items()}
        width = max(map(len, parts))
        return [f"{name:{width}}{time:12.4f}  ({_share(time, whole):.1%})" for name, time in parts.items()]

    def table(self, sorted_key: str | None = None) -> str:
        columns: dict[str, Callable[[Row], str]] = {
            "Event": lambda row: (
                ("  " * (len(row.path) - 1) if len(row.path) > 1 else f"thread{row.thread}::") + row.path[-1]
            ),
            "Calls": lambda row: str(row.calls),
            "Total": lambda row: f"{row.total:.4f}",
            "CPU Time (Ratio)": lambda row: f"{row.cpu:.4f} ({_share(row.cpu, row.total):.2f})",
            "GPU Time (Ratio)": lambda row: f"{row.gpu:.4f} ({_share(row.gpu, row.total):.2f})",
            "Min.": lambda row: f"{row.min:.4f}",
            "Max.": lambda row: f"{row.max:.4f}",
            "Ave.": lambda row: f"{row.ave:.4f}",
            "Ratio.": lambda row: f"{row.ratio:.4f}",
        }
        titles = [title for title in columns if self._state == "All" or "Time" not in title]
        cells = [titles, *([columns[title](row) for title in titles] for row in self.rows(sorted_key))]
        widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
        lines = ["".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        order = f"sorted by {sorted_key}" if sorted_key in SORT_KEYS else "in running order"
        return "\n".join(
            [f"Profiling report (state {self._state}, in ms, {order})", "", *self._summary(), "", *lines]
        )

    def events(self) -> Iterator[Event]:
        """Those of every thread, each before the events beneath it."""
        return (each for events in self.recording.threads for event in events for each in event.walk())

    def layers(self) -> dict[LayerPath, float]:
        """The ms that each layer's own kernels took, without those of the layers inside it."""
        times: dict[LayerPath, float] = {}
        for total in kernel_totals(self.events()):
            times[total.paths[0]] = times.get(total.paths[0], 0) + total.time
        return times

    def layer_rows(self, fold: bool = True) -> list[LayerRow]:
        """The whole program, then each layer before those inside it. Repeated layers `fold` into one row."""
        return layer_rows(kernel_totals(self.events()), fold)

    def kernel_rows(self, fold: bool = True) -> list[KernelRow]:
        """The slowest first. The same kernels of repeated layers `fold` into one row."""
        return kernel_rows(kernel_totals(self.events()), fold)

    def breakdown(self, *, expand: bool = False, runs: int | None = None) -> str:
        """Time by kind of work, by layer and by kernel. Given the number of `runs`, it is that of one run.

        With `expand`, nothing is folded or left out.
        """
        if runs is not None and (not isinstance(runs, int) or runs < 1):
            raise ValueError(f"runs must be a whole number of at least 1, not {runs!r}")
        if not (totals := kernel_totals(self.events())):
            return "No kernel ran."
        tables = [
            breakdown_text.overview(totals, self.events(), runs),
            breakdown_text.layer_table(layer_rows(totals, not expand), runs, expand),
            breakdown_text.kernel_table(kernel_rows(totals, not expand), runs, expand),
        ]
        return "\n\n".join(filter(None, tables))

    def chrome_trace(self) -> dict[str, Any]:
        """Spans on the host's clock, in microseconds. Each carries the device's time for its work."""
        return chrome_trace(self.recording.threads)


def check_sorted_key(sorted_key: str | None) -> None:
    if sorted_key not in (None, "default", *SORT_KEYS):
        raise ValueError(
            f"sorted_key must be None or one of {', '.join(map(repr, SORT_KEYS))}, not {sorted_key!r}"
        )


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0
