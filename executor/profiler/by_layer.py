"""Time by layer, as a tree in which repeated layers are folded into one row."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock.executor.profiler.kernel_totals import PHASES, KernelTotal, rates
from oarlock.executor.report.folding import merged
from oarlock.graph.layer_paths import LayerPath, format_path, without_indices

# A list of layers seldom holds more kinds than this, and comparing each with all would take quadratic time.
_MOST_KINDS = 16
# One of several repeated layers stands out at this many times their mean, and this share of the whole more.
_OUTLIER, _LEAST_EXCESS = 1.5, 0.02


class LayerRow(NamedTuple):
    """A layer with all that is inside it, or several `layers` that repeat each other. Times are in ms.

    `own` is the part of `total` that belongs to no layer inside. `layers` has the time of each, by its name.
    If one of them stands out, `slowest` is its name and its time over their mean.
    """

    path: LayerPath
    layers: dict[str, float]
    total: float
    own: float
    ratio: float
    forward: float
    backward: float
    update: float
    slowest: tuple[str, float] | None
    flops: int
    bytes: int
    flops_per_second: float | None
    bytes_per_second: float | None


@dataclass(eq=False)
class _Layer:
    """`kernels` include those of the layers inside it."""

    path: LayerPath
    kernels: list[KernelTotal] = field(default_factory=list)
    children: dict[str, "_Layer"] = field(default_factory=dict)

    @property
    def time(self) -> float:
        return sum(each.time for each in self.kernels)

    def contents(self) -> set[Hashable]:
        """What tells one kind of layer from another.

        That is the shapes at which it multiplies, or else the layers inside it, or else its forward ops.
        """
        forward = [each for each in self.kernels if each.phase == "forward"]
        multiplied: set[Hashable] = {(each.main.type, each.shapes) for each in forward if each.flops}
        return multiplied or {*without_indices(tuple(self.children))} or {each.main.type for each in forward}


def layer_rows(totals: Sequence[KernelTotal], fold: bool) -> list[LayerRow]:
    """The whole program, whose path is empty, and then each layer before those inside it, slowest first."""
    root = _Layer((), list(totals))
    for total in totals:
        layer = root
        for name in total.paths[0]:
            if name not in layer.children:
                layer.children[name] = _Layer((*layer.path, name))
            layer = layer.children[name]
            layer.kernels.append(total)
    return list(_rows((), [root], root.time, fold)) if totals else []


def _rows(path: LayerPath, layers: list[_Layer], whole: float, fold: bool) -> Iterator[LayerRow]:
    kernels = [each for layer in layers for each in layer.kernels]
    total = sum(each.time for each in kernels)
    forward, backward, update = (
        sum(each.time for each in kernels if each.phase == phase) for phase in PHASES
    )
    yield LayerRow(
        path,
        {format_path(layer.path): layer.time for layer in layers},
        total,
        sum(each.time for each in kernels if len(each.paths[0]) == len(path)),
        total / whole if whole else 0,
        forward,
        backward,
        update,
        _slowest(layers, total / whole if whole else 0),
        sum(each.flops for each in kernels),
        sum(each.bytes for each in kernels),
        *rates(kernels),
    )
    children: dict[str, list[_Layer]] = {}
    for layer in layers:
        for name, child in layer.children.items():
            children.setdefault(name, []).append(child)
    groups = _folded(children) if fold else children
    for name, group in sorted(groups.items(), key=lambda item: -sum(layer.time for layer in item[1])):
        yield from _rows((*path, name), group, whole, fold)


def _slowest(layers: list[_Layer], share: float) -> tuple[str, float] | None:
    times = {layer.path: sum(each.usual_time for each in layer.kernels) for layer in layers}
    path, total = max(times, key=times.__getitem__), sum(times.values())
    factor = times[path] * len(times) / total if total else 0
    stands_out = factor >= _OUTLIER and (factor - 1) * share / len(times) >= _LEAST_EXCESS
    return (format_path(path), factor) if stands_out else None


def _folded(children: dict[str, list[_Layer]]) -> dict[str, list[_Layer]]:
    """Merges siblings whose names differ only in an index, unless they are of different kinds.

    Fusion may move a little of one layer's work into its neighbour, so half of their contents must agree.
    """
    families: dict[str, list[tuple[set[Hashable], list[str]]]] = {}
    for name, layers in children.items():
        kinds = families.setdefault(without_indices((name,))[0], [])
        contents = set[Hashable]().union(*(layer.contents() for layer in layers))
        for known, names in kinds[-_MOST_KINDS:]:
            if 2 * len(known & contents) >= len(known | contents):
                names.append(name)
                break
        else:
            kinds.append((contents, [name]))
    return {
        family_label(pattern, names, len(kinds) == 1): [layer for name in names for layer in children[name]]
        for pattern, kinds in families.items()
        for _, names in kinds
    }


def family_label(pattern: str, names: Collection[str], is_whole_family: bool) -> str:
    """As in `block_*` for all of a family, and `block_{0,3,6}` for some."""
    return (
        pattern
        if is_whole_family and len(names) > 1
        else merged(sorted(names, key=lambda name: (len(name), name)))
    )
