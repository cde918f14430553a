"""Offers each node to the rules for its op, and puts what they build in place of what they match.

A rule may change how a result rounds, but a result that was exact must stay exact, since a `floor` or
a cast may follow. So no rule moves a factor across a sum: `(41 @ [[1]]) / 41` is 1, and `41 @ [[1 / 41]]` is
not. A scale or a batch norm after a matmul or a convolution is fused as its epilogue instead.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from oarlock.executor.dataflow import Dataflow, Node
from oarlock.executor.planner.passes.rewrite.activations import clip, gelu, hard_swish
from oarlock.executor.planner.passes.rewrite.attention import attention
from oarlock.executor.planner.passes.rewrite.attention_grad import attention_grad
from oarlock.executor.planner.passes.rewrite.graph import Graph, Match, operands
from oarlock.executor.planner.passes.rewrite.layer_norm import layer_norm
from oarlock.executor.planner.passes.rewrite.windows import WINDOW_GRADIENTS, add_to_window
from oarlock.graph.definition import as_list
from oarlock.graph.dtypes import FLOATS

Rule = Callable[[Graph, Node], Match | None]

# A rule starts from the rarest op of its pattern and looks both ways, so most nodes cost one look-up.
RULES: Mapping[str, Sequence[Rule]] = {
    "sqrt": [layer_norm],
    "rsqrt": [layer_norm],
    "power": [layer_norm],
    "pow": [layer_norm],
    "erf": [gelu],
    "tanh": [gelu],
    "where": [clip],
    "maximum": [clip],
    "minimum": [clip],
    "clip": [hard_swish],
    # The gradient goes first, since it reads values inside the forward pattern.
    "softmax": [attention_grad, attention],
    **dict.fromkeys(WINDOW_GRADIENTS, (add_to_window,)),
}


def rewrite(flow: Dataflow) -> None:
    """16-bit patterns are replaced too, since both they and their replacements compute in float32."""
    pending = [node for node in reversed(flow.nodes) if node.type in RULES]
    if not pending:
        return
    graph = Graph(flow)
    replacements: dict[Node, list[Node]] = {}
    positions = {node: number for number, node in enumerate(flow.nodes)}
    while pending:
        anchor = pending.pop()
        first = anchor.outputs[0]
        if anchor in graph.removed or first in graph.fixed or first.meta.dtype not in FLOATS:
            continue
        for rule in RULES[anchor.type]:
            if (match := rule(graph, anchor)) and (inside := _self_contained(graph, anchor, match)):
                if (last := _place_for(graph, match, positions)) is None:
                    continue
                # The replacement has one precision, which is that of the pattern's matmuls if it has any.
                matmuls = [node for node in inside if node.definition.takes_reduced_precision]
                if len({node.wanted_precision and node.wanted_precision.dtype for node in matmuls}) > 1:
                    continue
                wanted = (last if last in matmuls or not matmuls else matmuls[0]).wanted_precision
                replacements[last] = nodes = _replace(graph, anchor if anchor in inside else last, match)
                for node in nodes:
                    node.wanted_precision, positions[node] = wanted, positions[last]
                # What one rule makes may be the start of another's pattern.
                pending += [node for node in nodes if node.type in RULES and node.type != anchor.type]
                flow.rewrites[rule.__name__] += 1
                if anchor in inside:
                    break

    def in_order(nodes: list[Node]) -> Iterator[Node]:
        for node in nodes:
            if node in replacements:
                yield from in_order(replacements[node])
            elif node not in graph.removed:
                yield node

    if replacements:
        flow.nodes = list(in_order(flow.nodes))
        flow.constants = {value: array for value, array in flow.constants.items() if graph.readers[value]}


def _place_for(graph: Graph, match: Match, positions: Mapping[Node, int]) -> Node | None:
    """The node whose place the replacement takes: that of the earliest result, if no input comes later."""
    place = min((graph.producers[each] for each in match.results), key=positions.__getitem__)
    sources = (graph.producers[each] for each in match.inputs if each and each in graph.producers)
    return None if match.other_results and any(positions[x] >= positions[place] for x in sources) else place


def _self_contained(graph: Graph, anchor: Node, match: Match) -> set[Node] | None:
    """The pattern's nodes, unless a value inside is read elsewhere or a `device_guard` divides it."""
    inputs = {graph.original(value) for value in (*match.inputs, *match.unread) if value}
    inside, pending = set(), match.results
    while pending:
        if (node := graph.producers[pending.pop()]) not in inside:
            inside.add(node)
            pending += [
                value
                for value in operands(node)
                if value not in graph.fixed and graph.original(value) not in inputs
            ]
    is_whole = all(
        node.device == anchor.device
        and all(value in match.results or graph.readers[value] <= inside for value in node.outputs)
        for node in inside
    )
    return inside if is_whole else None


def _replace(graph: Graph, anchor: Node, match: Match) -> list[Node]:
    """The new nodes define the same `Value` object as the old ones, so its name and readers stay."""
    scratch, old = graph.scratch, [graph.producers[each] for each in match.results]
    with scratch.marked_as(anchor):
        result = match.build(*(scratch.variable(value) if value else None for value in match.inputs))
    nodes = scratch.collect(dict(zip(as_list(result), match.results, strict=True)), match.result.variable)
    for node in nodes:
        graph.add(node)
    for node in old:
        graph.remove(node)
    return nodes
