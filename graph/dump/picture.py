"""The boxes, arrows and groups that every kind of dump is written from. It holds only plain data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from oarlock.graph.errors import SourceLine
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import format_attribute

BoxKind = Literal["op", "transform", "feed", "state", "constant", "fetch"]
GroupKind = Literal["role", "scope", "block", "segment", "kernel"]
# "metadata": only the shape and dtype are read. "avoided": a rule spared a copy between two places.
ArrowKind = Literal["data", "metadata", "avoided"]


class Group(NamedTuple):
    """A frame round boxes. Groups that are equal are one group."""

    kind: GroupKind
    label: str
    parent: "Group | None" = None


def in_name_scope(parent: Group | None, name_scope: str) -> Group | None:
    """The innermost group of a scope such as "encoder/attention", inside `parent`."""
    for name in filter(None, name_scope.split("/")):
        parent = Group("scope", name, parent)
    return parent


class Port(NamedTuple):
    """A tensor that a box reads or yields."""

    slot: str
    name: str
    meta: TensorMeta


@dataclass(eq=False)
class Box:
    """`title` and `lines` are drawn. The rest is shown on request. A `warning` marks the box."""

    kind: BoxKind
    title: str
    lines: list[str]
    group: Group | None = None
    place: str | None = None
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    source: SourceLine | None = None
    warning: str | None = None

    def groups(self) -> list[Group]:
        """All that the box lies in, from the outermost."""
        groups, group = [], self.group
        while group is not None:
            groups.append(group)
            group = group.parent
        return groups[::-1]


class Arrow(NamedTuple):
    source: Box
    target: Box
    variable: str
    slot: str
    kind: ArrowKind = "data"


@dataclass
class Picture:
    """Each box comes after those it reads from. `text` is the whole subject in words."""

    title: str
    text: str
    boxes: list[Box] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)

    def add(self, box: Box) -> Box:
        self.boxes.append(box)
        return box

    def box_ids(self) -> dict[Box, str]:
        """Identifiers are generated, so that no name of the user's is ever parsed as syntax."""
        return {box: f"n{number}" for number, box in enumerate(self.boxes)}

    def group_ids(self) -> dict[Group, str]:
        """Every group that holds a box, each after its parent."""
        groups = dict.fromkeys(group for box in self.boxes for group in box.groups())
        return {group: f"g{number}" for number, group in enumerate(groups)}


def describe_outputs(outputs: list[Port]) -> list[str]:
    """The lines that stand under an op's name."""
    if len(outputs) == 1:
        return [outputs[0].name, str(outputs[0].meta)]
    shown = [f"{port.name}: {port.meta}" for port in outputs]
    return shown if len(shown) <= 4 else [*shown[:3], f"and {len(shown) - 3} more"]


def plain(attribute: Any) -> Any:
    """An attribute as JSON can hold it: text, unless it is a finite number, a truth value or a list."""
    if isinstance(attribute, np.generic):
        attribute = attribute.item()
    if isinstance(attribute, tuple | list):
        return [plain(each) for each in attribute]
    is_finite = isinstance(attribute, int) or (isinstance(attribute, float) and math.isfinite(attribute))
    return attribute if is_finite or attribute is None else format_attribute(attribute)
