"""What a comparison finds, for one variable and for one layer."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from oarlock.graph.errors import SourceLine
from oarlock.graph.layer_paths import LayerPath, format_path

Cause = Literal["op", "rounding", "fusion"]


@dataclass(frozen=True)
class Difference:
    """How one write of a variable differs. Each pair has the first executor's, and then the other's."""

    variable: str
    # Which write of the variable it is, from 1, and how many the program has.
    write: int
    writes: int
    op: str
    role: str
    layer: str
    layer_path: LayerPath
    source: SourceLine
    dtype: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    error: float
    tolerance: float
    # The worst element, if any differs.
    index: tuple[int, ...] | None
    values: tuple[float, float] | None
    # Why it `exceeds` its tolerance. This is looked for only up to the first op that is at fault.
    cause: Cause | None = None
    # If its op is at fault: the earlier ops whose results could not be watched, which may be as well.
    computed_with: tuple[str, ...] = ()

    @property
    def exceeds(self) -> bool:
        return self.error > self.tolerance


class LayerError(NamedTuple):
    """The variables that one layer's ops write, with those of its gradients and updates."""

    path: LayerPath
    variables: Sequence[Difference]

    @property
    def layer(self) -> str:
        return format_path(self.path)

    @property
    def worst(self) -> Difference:
        return max(self.variables, key=lambda each: each.error)

    @property
    def error(self) -> float:
        return self.worst.error

    @property
    def median(self) -> float:
        return median_error(self.variables)


def median_error(variables: Iterable[Difference]) -> float:
    """Of those that differ at all, since sizes, masks and constants would otherwise make it 0."""
    return statistics.median_low([each.error for each in variables if each.error] or [0.0])


def by_layer(variables: Sequence[Difference], depth: int | None = None) -> list[LayerError]:
    groups: dict[LayerPath, list[Difference]] = {}
    for each in variables:
        groups.setdefault(each.layer_path[:depth], []).append(each)
    return [LayerError(path, members) for path, members in groups.items()]
