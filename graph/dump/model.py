"""The nodes, edges and groups from which every dump format is written. They hold only plain data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from oarlock.graph.errors import SourceLine
from oarlock.graph.layer_paths import LayerPath, common_path
from oarlock.graph.meta import TensorMeta
from oarlock.graph.printing import format_attribute

NodeKind = Literal["op", "transform", "feed", "state", "constant", "fetch"]
GroupKind = Literal["role", "scope", "block", "segment", "kernel"]
# "metadata": only the shape and dtype are read. "avoided": a rule made a copy between two places needless.
# "argument": the op passes the tensor on to the blocks that it owns.
EdgeKind = Literal["data", "metadata", "avoided", "argument"]


class Group(NamedTuple):
    """Nodes that belong together, such as those of one fused kernel. Groups nest, and compare by value."""

    kind: GroupKind
    label: str
    parent: "Group | None" = None


# The kinds and labels of groups, from the outermost to the innermost.
Levels = tuple[tuple[GroupKind, str], ...]


def levels_of(role: str, path: LayerPath, owner_role: str, owner_path: LayerPath) -> Levels:
    """The groups round an op, without those that it shares with the op that owns its block.

    A "scope" is a layer or a name scope. The role is outermost, since one group round a layer and its
    gradients would span the drawing.
    """
    names = path[len(common_path([path, owner_path])) :]
    scopes: Levels = tuple(("scope", name) for name in names)
    return scopes if role == owner_role else (("role", role), *scopes)


def nested_in(parent: Group | None, levels: Levels) -> Group | None:
    """The innermost group of the levels, inside `parent`."""
    for kind, label in levels:
        parent = Group(kind, label, parent)
    return parent


class Port(NamedTuple):
    """A tensor that a node reads or yields."""

    slot: str
    name: str
    meta: TensorMeta


@dataclass(eq=False)
class DumpNode:
    """A drawing shows `title`, `lines` and `warning`. The other fields go into JSON, HTML and networkx."""

    kind: NodeKind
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
    op_type: str | None = None
    # What a profile measured for the kernels whose main op this is.
    milliseconds: float = 0

    def groups(self) -> list[Group]:
        """The groups that contain the node, from the outermost to the innermost."""
        groups, group = [], self.group
        while group is not None:
            groups.append(group)
            group = group.parent
        return groups[::-1]


class Edge(NamedTuple):
    """`target` reads `tensor`, which `source` yields."""

    source: DumpNode
    target: DumpNode
    tensor: Port
    kind: EdgeKind = "data"


@dataclass
class DumpGraph:
    """An acyclic graph, with its `nodes` in topological order. `text` is the printed program or plan.

    A tensor that an op passes to its blocks has `edges` to the nodes in them that read it. Its edge to the
    op itself would only clutter a drawing, so that one is kept apart in `argument_edges`.
    """

    title: str
    text: str
    nodes: list[DumpNode] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    argument_edges: list[Edge] = field(default_factory=list)
    # Further top-level entries of the JSON dump.
    extras: dict[str, Any] = field(default_factory=dict)
    # Profiled time that is known to be a group's, but is not that of any node in it.
    own_milliseconds: dict[Group, float] = field(default_factory=dict)

    def add(self, node: DumpNode) -> DumpNode:
        self.nodes.append(node)
        return node

    def connect(self, source: DumpNode, target: DumpNode, tensor: Port, kind: EdgeKind = "data") -> None:
        (self.argument_edges if kind == "argument" else self.edges).append(Edge(source, target, tensor, kind))

    def node_ids(self) -> dict[DumpNode, str]:
        """Identifiers are generated, so that no name of the user's is ever parsed as syntax."""
        return {node: f"n{number}" for number, node in enumerate(self.nodes)}

    def group_ids(self) -> dict[Group, str]:
        """Every group that holds a node, each after its parent."""
        members = {node.group: node for node in self.nodes}.values()
        groups = dict.fromkeys(group for node in members for group in node.groups())
        return {group: f"g{number}" for number, group in enumerate(groups)}


def describe_outputs(outputs: list[Port]) -> list[str]:
    """The lines that a drawing shows under an op's name."""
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
