"""The tables by layer and by kernel, as text."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from oarlock.executor.profiler.by_kernel import KernelRow
from oarlock.executor.profiler.by_layer import LayerRow
from oarlock.executor.profiler.events import Event
from oarlock.executor.profiler.kernel_totals import PHASES, KernelTotal, format_shapes, rates
from oarlock.executor.report.wording import plural
from oarlock.graph.errors import printable
from oarlock.graph.layer_paths import LayerPath, format_path

# Unless a table is expanded, it leaves out layers with a smaller share, and kernels after these.
_LEAST_RATIO = 0.01
_MOST_KERNELS = 20
_WIDEST_NAME = 44
_OVERHEADS = ("compile and bind", "prepack weights")


def layer_table(rows: Sequence[LayerRow], runs: int | None, expand: bool) -> str:
    """Empty if there is only one phase and no layer."""
    phases = [phase for phase in PHASES if getattr(rows[0], phase)]
    phases = phases if phases != ["forward"] else []
    if len(rows) == 1 and not phases:
        return ""
    children: dict[LayerPath, list[LayerRow]] = {row.path: [] for row in rows}
    for row in rows[1:]:
        children[row.path[:-1]].append(row)

    def lines(row: LayerRow, depth: int, start: int) -> Iterator[list[str]]:
        # A layer that only holds another shares its line.
        while row.path and not row.own and len(children[row.path]) == 1:
            (row,) = children[row.path]
        name = _fitted(format_path(row.path[start:]), expand) if row.path else "(all)"
        times = (_time(getattr(row, phase), runs) for phase in phases)
        yield [
            "  " * depth + name,
            str(len(row.layers)) if len(row.layers) > 1 else "",
            _time(row.total, runs),
            f"{row.ratio:.1%}",
            _time(row.own, runs) if children[row.path] else "",
            *times,
            _giga(row.flops_per_second),
            _giga(row.bytes_per_second),
            f"{_fitted(row.slowest[0], expand)}, {row.slowest[1]:.1f} x the mean" if row.slowest else "",
        ]
        inside = children[row.path]
        shown = [each for each in inside if expand or each.ratio >= _LEAST_RATIO]
        if shown and len(inside) == len(shown) + 1:  # Its name takes no more room than "(1 more)".
            shown = inside
        for each in shown:
            yield from lines(each, depth + 1, len(row.path))
        if shown and (rest := inside[len(shown) :]):
            total, ratio = sum(each.total for each in rest), sum(each.ratio for each in rest)
            yield [f"{'  ' * depth}  ({len(rest)} more)", "", _time(total, runs), f"{ratio:.1%}"]

    titles = ["Layer", "Count", "Time", "Share", "Own", *map(str.title, phases), "GFLOP/s", "GB/s", "Slowest"]
    table = _aligned(titles, list(lines(rows[0], 0, 0)), left=("Layer", "Slowest"))
    return "\n".join([f"Time by layer ({_unit(runs)})", "", *table])


def kernel_table(rows: Sequence[KernelRow], runs: int | None, expand: bool) -> str:
    has_phases, has_places = any(row.phase != "forward" for row in rows), len({row.place for row in rows}) > 1
    shown = rows if expand else rows[:_MOST_KERNELS]
    cells = [
        [
            _fitted(row.name, expand, keeps_end=False),
            _fitted(row.layer or row.source, expand),
            row.phase if has_phases else "",
            row.place if has_places else "",
            f"{row.calls / (runs or 1):.6g}",
            _time(row.total, runs),
            f"{row.ratio:.1%}",
            _giga(row.flops_per_second),
            _giga(row.bytes_per_second),
            format_shapes(row.shapes),
        ]
        for row in shown
    ]
    if rest := rows[len(shown) :]:
        calls, total = sum(row.calls for row in rest), sum(row.total for row in rest)
        figures = f"{calls / (runs or 1):.6g}", _time(total, runs), f"{sum(row.ratio for row in rest):.1%}"
        cells.append([f"({len(rest)} more)", "", "", "", *figures])
    titles = ["Kernel", "Layer", "Phase", "Place", "Calls", "Time", "Share", "GFLOP/s", "GB/s", "Shapes"]
    table = _aligned(titles, cells, left=("Kernel", "Layer", "Phase", "Place", "Shapes"))
    return "\n".join([f"Time by kernel ({_unit(runs)})", "", *table])


def overview(totals: Sequence[KernelTotal], events: Iterable[Event], runs: int | None) -> str:
    """The kernels that arithmetic limits, those that memory limits, and the work that is in no kernel."""
    cells = []
    for name, multiplies in (("matmuls, convolutions and attention", True), ("other kernels", False)):
        if part := [each for each in totals if bool(each.flops) == multiplies]:
            calls, time = sum(each.calls for each in part), sum(each.time for each in part)
            cells.append([name, f"{calls / (runs or 1):.6g}", _time(time, runs), *map(_giga, rates(part))])
    outside: dict[str, list[float]] = {}
    for event in events:
        if event.kind == "copy" or (event.kind == "op" and event.name in _OVERHEADS):
            outside.setdefault(event.name, []).append(1000 * event.own_seconds)
    for name, times in outside.items():
        cells.append([name, f"{len(times) / (runs or 1):.6g}", _time(sum(times), runs)])
    table = _aligned(["Work", "Calls", "Time", "GFLOP/s", "GB/s"], cells, left=("Work",))
    if any(each.is_launch_time for each in totals):
        table.append("Only the host's clock was read, so a device's kernel has the time of its launch.")
    return "\n".join([f"Time by kind of work ({_unit(runs)})", "", *table])


def _unit(runs: int | None) -> str:
    return "in ms" if runs is None else f"in ms a run, over {plural(runs, 'run')}"


def _time(milliseconds: float, runs: int | None) -> str:
    return f"{milliseconds / (runs or 1):.3f}" if milliseconds else ""


def _giga(rate: float | None) -> str:
    return f"{rate / 1e9:.{1 if rate >= 1e9 else 3}f}" if rate else ""


def _fitted(name: str, expand: bool, keeps_end: bool = True) -> str:
    name = printable(name)
    if expand or len(name) <= _WIDEST_NAME:
        return name
    return f"...{name[3 - _WIDEST_NAME :]}" if keeps_end else f"{name[: _WIDEST_NAME - 3]}..."


def _aligned(titles: list[str], rows: list[list[str]], left: Collection[str]) -> list[str]:
    """A row may be short. A column with nothing in it is left out."""
    padded = (row + [""] * (len(titles) - len(row)) for row in rows)
    columns = []
    for column in zip(titles, *padded, strict=True):
        if any(column[1:]):
            width, align = max(map(len, column)), str.ljust if column[0] in left else str.rjust
            columns.append([align(cell, width) for cell in column])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]
