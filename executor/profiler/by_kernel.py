"""Time by kernel. The same kernel of repeated layers has one row."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from oarlock.executor.profiler.by_layer import family_label
from oarlock.executor.profiler.kernel_totals import KernelTotal, ShapeRanges, rates
from oarlock.executor.report.wording import format_sources
from oarlock.graph.layer_paths import LayerPath, format_path, without_indices

# For each path without its indices, the names that its last part stands for.
_Families: TypeAlias = dict[LayerPath, set[str]]


class KernelRow(NamedTuple):
    """Kernels with the same ops, shapes and phase. `total` is in ms, and all counts are for all `calls`.

    `main_op` does most of the work. `layer` is its layer, and `layers` are those of all the ops. `shapes` are
    its inputs', with the least and the greatest size of each axis.
    """

    name: str
    main_op: str
    layer: str
    layers: tuple[str, ...]
    phase: str
    place: str
    source: str
    shapes: ShapeRanges
    calls: int
    total: float
    ratio: float
    flops: int
    bytes: int
    flops_per_second: float | None
    bytes_per_second: float | None


def kernel_rows(totals: Sequence[KernelTotal], fold: bool) -> list[KernelRow]:
    """The slowest first."""
    groups: dict[object, list[KernelTotal]] = {}
    for each in totals:
        key = (
            each.name,
            each.main.type,
            without_indices(each.paths[0]),
            each.phase,
            each.main.place,
            each.shapes,
        )
        groups.setdefault(key if fold else each, []).append(each)
    whole = sum(each.time for each in totals)
    families: _Families = {}
    for path in {each.paths[0] for each in totals}:
        for depth, name in enumerate(path, 1):
            families.setdefault(without_indices(path)[:depth], set()).add(name)
    return sorted((_row(group, whole, families) for group in groups.values()), key=lambda row: -row.total)


def _row(group: list[KernelTotal], whole: float, families: _Families) -> KernelRow:
    first, time = group[0], sum(each.time for each in group)
    return KernelRow(
        first.name,
        first.main.type,
        _layer(group, families),
        tuple(dict.fromkeys(format_path(path) for each in group for path in each.paths if path)),
        first.phase,
        str(first.main.place),
        format_sources(each.main.source for each in group),
        first.shapes,
        sum(each.calls for each in group),
        time,
        time / whole if whole else 0,
        sum(each.flops for each in group),
        sum(each.bytes for each in group),
        *rates(group),
    )


def _layer(group: list[KernelTotal], families: _Families) -> str:
    """The layers as one path, such as `layers.*.convs.{0,2}`. A file's node in no layer has its own name."""
    if pattern := without_indices(group[0].paths[0]):
        levels = map(set, zip(*(each.paths[0] for each in group), strict=True))
        return format_path(
            family_label(pattern[depth], level, level == families[pattern[: depth + 1]])
            for depth, level in enumerate(levels)
        )
    names = list(dict.fromkeys(each.main.layer for each in group if each.main.layer))
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else "".join(names)
