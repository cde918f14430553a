"""Replaces LoD tensors and SelectedRows by their dense parts, so that no later pass has to know them."""

from collections.abc import Mapping
from dataclasses import replace

from oarlock.executor.dataflow import Dataflow, FetchedParts, LevelFeed, Node, Value
from oarlock.executor.planner.passes.scratch import Scratch
from oarlock.executor.planner.passes.trace import drop_unread
from oarlock.graph.dtypes import INT64
from oarlock.graph.kinds import Level, Parts, Sequences, SparseRows, WholeOp, values_of
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.sparse import densified
from oarlock.graph.places import HOST
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape, unknown_size


def decompose(flow: Dataflow, feeds: Mapping[str, TensorMeta]) -> None:
    """`feeds` has the requested shapes, which replace the symbol that `trace` gave a LoD tensor's rows."""
    made = (value for node in flow.nodes for value in node.outputs)
    if all(value.meta.is_dense for value in (*flow.feeds.values(), *made)):
        return
    rewriter = _Rewriter(flow)
    for position, (name, value) in enumerate(list(flow.feeds.items())):
        if value.meta.lod_level:
            rewriter.feed(position, value, feeds[name].shape)
    nodes, flow.nodes = flow.nodes, []
    for node in nodes:
        rewriter.add(node)
    flow.writes = {name: rewriter.as_state(value, nodes) for name, value in flow.writes.items()}
    rewriter.fetch()
    # A decomposition computes every part of its result, and few plans read them all.
    needed = drop_unread(flow)
    for name in [name for name in flow.level_feeds if flow.feeds[name] not in needed]:
        del flow.feeds[name], flow.level_feeds[name]


class _Rewriter:
    """Asks each op that has a LoD or sparse operand to append its dense equivalent to a scratch program."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._scratch = Scratch()
        # What the trace inferred, for each value that has been replaced or has been given dense sizes.
        self._traced: dict[Value, TensorMeta] = {}
        self._parts: dict[Value, Parts] = {}

    def _parts_of(self, value: Value) -> Parts:
        if value not in self._parts:
            self._parts[value] = self._scratch.variable(value)
        return self._parts[value]

    def _dense(self, value: Value) -> Value:
        return self._scratch.values[values_of(self._parts[value])] if value in self._parts else value

    def feed(self, position: int, value: Value, shape: Shape) -> None:
        name, depth = value.variable, value.meta.lod_level
        self._traced[value], value.meta = value.meta, replace(value.meta, shape=shape, lod_level=0)
        counts = [*(unknown_size(f"{name}.sequences{level or ''}") for level in range(depth)), shape[0]]

        def part_feed(level: int, part: str) -> Variable:
            meta = TensorMeta((counts[level + (part == "owners")],), INT64, place=HOST)
            fed = Value(f"{name}@lod{level}.{part}", meta)
            if part == "longest":
                fed.meta = replace(meta, shape=(), contents=(unknown_size(fed.name),))
            self._flow.feeds[fed.name] = fed
            self._flow.level_feeds[fed.name] = LevelFeed(position, level, part)
            return self._scratch.variable(fed)

        levels = (Level(*(part_feed(level, part) for part in Level._fields)) for level in range(depth))
        self._parts[value] = Sequences(self._scratch.variable(value), tuple(levels))

    def add(self, node: Node) -> None:
        traced = {
            slot: [self._traced.get(value, value.meta) for value in values]
            for slot, values in node.inputs.items()
        }
        metas = [
            *(meta for given in traced.values() for meta in given),
            *(each.meta for each in node.outputs),
        ]
        if all(meta.is_dense for meta in metas):
            node.inputs = {slot: [*map(self._dense, values)] for slot, values in node.inputs.items()}
            self._traced.update((value, value.meta) for value in node.outputs)
            for value, meta in zip(node.outputs, node.infer()[0], strict=True):
                value.meta = meta
            self._flow.nodes.append(node)
            return
        whole = WholeOp(node.definition, traced, node.attributes, [value.meta for value in node.outputs])
        inputs = {slot: [*map(self._parts_of, values)] for slot, values in node.inputs.items()}
        with self._scratch.marked_as(node):
            results = whole.decompose(inputs)
        self._traced.update((value, value.meta) for value in node.outputs)
        self._parts.update(zip(node.outputs, results, strict=True))
        self._collect(
            node, {values_of(parts): value for parts, value in zip(results, node.outputs, strict=True)}
        )

    def _collect(self, origin: Node, named: Mapping[Variable, Value]) -> None:
        """Moves the scratch ops to the plan. If `origin` became other ops, its type is their name scope."""
        given = {variable: Value(value.variable, variable.meta) for variable, value in named.items()}
        nodes = self._scratch.collect(given, origin.outputs[0].variable if origin.outputs else "")
        if all(node.definition is not origin.definition for node in nodes):
            for node in nodes:
                node.nesting = origin.nesting.in_name_scope(origin.type)
        self._flow.nodes += nodes

    def as_state(self, value: Value, nodes: list[Node]) -> Value:
        """The value as a dense tensor, since a scope holds no other kind."""
        if not isinstance(parts := self._parts.get(value), SparseRows):
            return self._dense(value)
        origin = next(node for node in nodes if value in node.outputs)
        with self._scratch.marked_as(origin):
            dense = densified(parts)
        self._collect(origin, {dense: value})
        return self._scratch.values[dense]

    def fetch(self) -> None:
        flow = self._flow
        wanted, flow.fetches = flow.fetches, [*map(self._dense, flow.fetches)]
        for position, value in enumerate(wanted):
            parts = self._parts.get(value)
            if isinstance(parts, Sequences | SparseRows):
                others = (
                    [each.lengths for each in parts.levels] if isinstance(parts, Sequences) else [parts.rows]
                )
                flow.fetched_parts[position] = FetchedParts(
                    range(len(flow.fetches), len(flow.fetches) + len(others)),
                    parts.height if isinstance(parts, SparseRows) else None,
                    isinstance(parts, SparseRows) and parts.absent,
                )
                flow.fetches += [self._scratch.values[each] for each in others]
