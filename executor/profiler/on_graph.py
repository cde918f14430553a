"""Puts a profile's times on the nodes of a graph dump."""

from collections.abc import Iterator

from oarlock.executor.dataflow import Node
from oarlock.executor.planner.passes.transforms import InsertedNode
from oarlock.executor.profiler.kernel_totals import kernel_totals
from oarlock.executor.profiler.tables import Profile
from oarlock.executor.report.as_graph import shown_role
from oarlock.graph.dump.model import DumpGraph, DumpNode, Group
from oarlock.graph.layer_paths import LayerPath, layer_path


def add_times(graph: DumpGraph, profile: Profile) -> None:
    """A kernel's time goes to its main op or, if the graph lacks that op, to the op's layer.

    The plan that ran is never the very one that is dumped, so ops are matched by layer and by variable.
    """
    totals = kernel_totals(profile.events())
    if not totals:
        raise ValueError("the profile is empty: no kernel ran while it was recorded")
    index = _Index(graph)
    for total in totals:
        if node := index.node_for(total.main):
            node.milliseconds += total.time
        elif group := index.layer_for(total.main):
            graph.own_milliseconds[group] = graph.own_milliseconds.get(group, 0) + total.time
    whole = sum(total.time for total in totals)
    shown = sum(node.milliseconds for node in graph.nodes) + sum(graph.own_milliseconds.values())
    if whole and not shown:
        raise ValueError("none of the profile's kernels is in this graph; is it that of another program?")
    graph.extras["profile"] = {"milliseconds": whole, "shown_milliseconds": shown}


def _enclosing(path: LayerPath) -> Iterator[LayerPath]:
    """From the path itself outwards. The planner puts the parts of an op that it decomposes a level down."""
    return (path[:length] for length in range(len(path), -1, -1))


class _Index:
    def __init__(self, graph: DumpGraph) -> None:
        self._writers: dict[tuple[LayerPath, str], list[DumpNode]] = {}
        self._layers: dict[tuple[str, LayerPath], Group] = {}
        for node in graph.nodes:
            if node.op_type is None:
                continue
            role, path = "forward", LayerPath()
            for group in node.groups():
                if group.kind == "role":
                    role = group.label
                elif group.kind == "scope":
                    path = (*path, group.label)
                else:
                    continue
                self._layers.setdefault((role, path), group)
            for port in node.outputs:
                self._writers.setdefault((path, port.name), []).append(node)

    def node_for(self, main: Node) -> DumpNode | None:
        """The writer of the same tensor. Its type may differ, since a rewrite may have replaced the op."""
        names = [value.name for value in main.outputs]
        if not isinstance(main, InsertedNode):
            names += [value.variable for value in main.outputs]
        for path in _enclosing(layer_path(main)):
            if writers := [node for name in names for node in self._writers.get((path, name), ())]:
                return max(writers, key=lambda node: node.op_type == main.type)
        return None

    def layer_for(self, main: Node) -> Group | None:
        keys = ((shown_role(main), path) for path in _enclosing(layer_path(main)))
        return next(filter(None, map(self._layers.get, keys)), None)
