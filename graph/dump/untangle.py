"""Keeps a large drawing readable, by leaving out long edges and splitting tall groups into several clusters.

Graphviz routes each edge and each cluster through every row that it crosses. In a training program every
layer is tied to its gradients, so the work grows with the square of the depth and yields a wall of lines.
"""

import bisect
import itertools
from collections import defaultdict
from typing import NamedTuple

from oarlock.graph.dump.model import DumpGraph, DumpNode, Edge, Group

# Up to this many crossings of a row by an edge, a graph is drawn as it is.
_MOST_CROSSINGS = 100
_MOST_ROWS_APART = 6


class Cluster(NamedTuple):
    """The outline that Graphviz draws round a group, or round one `piece` of a group that spans many rows."""

    group: Group
    piece: int


class Drawing(NamedTuple):
    """`contents` lists what lies directly inside each cluster, and under None what lies in no cluster."""

    contents: dict[Cluster | None, list[DumpNode | Cluster]]
    long_edges: set[Edge]


def untangle(graph: DumpGraph) -> Drawing:
    rows = _rows(graph)
    lengths = {edge: rows[edge.target] - rows[edge.source] for edge in graph.edges}
    if sum(lengths.values()) - len(lengths) <= _MOST_CROSSINGS:
        return Drawing(_clustered(dict.fromkeys(rows, 0)), set())
    return Drawing(_clustered(rows), {edge for edge, length in lengths.items() if length > _MOST_ROWS_APART})


def _rows(graph: DumpGraph) -> dict[DumpNode, int]:
    """Ranks each node just above its first reader, so that at least the edge to that reader is short."""
    import networkx  # It is slow to import.

    dag = networkx.DiGraph()
    dag.add_nodes_from(graph.nodes)
    dag.add_edges_from((edge.source, edge.target) for edge in graph.edges)
    rows = dict.fromkeys(graph.nodes, 0)
    for row, generation in enumerate(networkx.topological_generations(dag)):
        rows |= dict.fromkeys(generation, row)
    for node in reversed(graph.nodes):
        rows[node] = min((rows[reader] - 1 for reader in dag.successors(node)), default=rows[node])
    return rows


def _clustered(rows: dict[DumpNode, int]) -> dict[Cluster | None, list[DumpNode | Cluster]]:
    """Cuts a group at each wide gap between its rows. Its subgroups share the gap, so clusters nest."""
    occupied: dict[Group, set[int]] = defaultdict(set)
    for node, row in rows.items():
        for group in node.groups():
            occupied[group].add(row)
    cuts = {
        group: [low for high, low in itertools.pairwise(sorted(each)) if low - high > _MOST_ROWS_APART]
        for group, each in occupied.items()
    }
    contents: dict[Cluster | None, list[DumpNode | Cluster]] = {None: []}
    for node, row in rows.items():
        outer = None
        for group in node.groups():
            cluster = Cluster(group, bisect.bisect_right(cuts[group], row))
            if cluster not in contents:
                contents[outer].append(cluster)
                contents[cluster] = []
            outer = cluster
        contents[outer].append(node)
    return contents
