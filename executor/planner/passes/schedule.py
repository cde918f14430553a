"""Orders the nodes into steps: compiled segments, and single nodes where the host must act."""

import itertools
from collections.abc import Iterable

from oarlock.executor.compiler.segment import Segment
from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.graph.definition import find_definition, read_contents
from oarlock.graph.places import Place
from oarlock.graph.sizes import is_static
from oarlock.kernels.backend import backend_of


def schedule(flow: Dataflow, compiled: bool) -> list[Node | Segment]:
    """Puts each node as late as it can go. That makes few segments, and leaves state writes in the last."""
    if not compiled:
        return list(flow.nodes)
    for node in flow.nodes:
        _inline_known_sizes(node)
        if not node.at_bind and not node.blocks:
            filled = node.definition.fill_attributes(node.input_metas(), node.attributes, read_contents)
            node.uncompiled_reason = node.definition.why_not_compiled(filled) or _why_unsupported(node)

    # Copies of fetches come after everything, so that they do not cut the last segment in two.
    read = {value for node in flow.nodes for _, value in node.reads()} | set(flow.writes.values())
    downloads = [node for node in flow.nodes if is_copy(node) and node.outputs[0] not in read]
    nodes = [node for node in flow.nodes if not is_copy(node) or node.outputs[0] in read]
    producers = {value: node for node in nodes for value in node.outputs}
    needed = {
        *flow.fetches,
        *flow.writes.values(),
        *(value for node in downloads for _, value in node.reads()),
    }

    groups: dict[tuple[int, int], list[Node]] = {}
    for node, depth in _depths(nodes, producers, needed).items():
        # At one depth nothing depends on anything else, and the executor's own segment goes last.
        order = 0 if _segment_place(node) is None else 1 + (node.place is flow.place)
        groups.setdefault((-depth, order), []).append(node)

    position = {node: index for index, node in enumerate(nodes)}
    steps: list[Node | Segment] = []
    for (_, order), members in sorted(groups.items(), reverse=True):
        if order == 0:
            steps += members
            needed.update(value for node in members for _, value in node.reads())
        else:
            included = sorted(_with_size_arithmetic(members, producers), key=position.__getitem__)
            # Only the last segment on the executor's place updates state in place. One on the host cannot
            # know yet whether a device's checks have failed.
            is_last = not steps and members[0].place is flow.place
            segment = _segment(flow, included, members[0].place, needed, updates_in_place=is_last)
            steps.append(segment)
            needed.update(segment.inputs)
    return [*reversed(steps), *downloads]


def _why_unsupported(node: Node) -> str | None:
    call = node.definition.required_call(node.key.dtype) if node.key else None
    if call is None or backend_of(node.place).supports(call):
        return None
    return f"the {node.place.backend} back end has no built-in {type(call).__name__} kernel"


def _inline_known_sizes(node: Node) -> None:
    """Turns constant size and axis inputs into attributes, since a segment treats any tensor as unknown."""
    known = {
        slot: metas
        for slot, metas in node.input_metas().items()
        if node.definition.slot(slot).attribute
        and all(meta.contents is not None and is_static(meta.contents) for meta in metas)
    }
    if known:
        node.attributes = node.definition.fill_attributes(known, node.attributes, read_contents)
        node.inputs = {slot: values for slot, values in node.inputs.items() if slot not in known}


def may_have_effects(node: Node) -> bool:
    return node.definition.has_side_effects or bool(node.blocks and node.uncompiled_reason)


def is_copy(node: Node) -> bool:
    return node.definition is find_definition("memcpy")


def _segment_place(node: Node) -> Place | None:
    return None if node.at_bind or node.uncompiled_reason else node.place


def _depths(nodes: list[Node], producers: dict[Value, Node], needed: set[Value]) -> dict[Node, int]:
    """How many steps must follow each node that runs, from the last node to the first.

    A segment does its size arithmetic itself, so such a node runs only if something else reads it.
    """
    depths: dict[Node, int] = {}
    least = {producers[value]: 0 for value in needed if value in producers}
    # For size arithmetic: the deepest segment on each place that includes it.
    includers: dict[Node, dict[Place, int]] = {}
    after_effect = 0
    # The gradients of recomputed regions keep their order on each place. A weight's would otherwise wait for
    # the last segment, and keep its region's values alive.
    of_next_gradient: dict[Place, int] = {}
    for node in reversed(nodes):
        readers = includers.get(node, {})
        runs_alone = _segment_place(node) is None and (node in least or not node.at_bind)
        if runs_alone or not node.at_bind:
            depths[node] = least.get(node, 0)
            if may_have_effects(node):
                depths[node] = max(depths[node], after_effect)
                after_effect = depths[node] + 1
            if not runs_alone and node.role == "backward" and node.nesting.recomputed:
                depths[node] = max(depths[node], of_next_gradient.get(node.place, 0))
                of_next_gradient[node.place] = depths[node]
            if not runs_alone:
                readers = {node.place: depths[node]}
        for slot, value in node.reads():
            if (producer := producers.get(value)) is None:
                continue
            if runs_alone:
                least[producer] = max(least.get(producer, 0), depths[node] + 1)
            for place, depth in readers.items():
                if producer.at_bind:
                    deepest = includers.setdefault(producer, {})
                    deepest[place] = max(deepest.get(place, 0), depth)
                else:
                    # A size that a kernel computes must be read back before its reader can be bound.
                    is_size = slot.attribute or value in node.read_as_sizes
                    joins = _segment_place(producer) is place and not is_size
                    least[producer] = max(least.get(producer, 0), depth + (not joins))
    return depths


def _with_size_arithmetic(members: Iterable[Node], producers: dict[Value, Node]) -> set[Node]:
    included, pending = set(members), list(members)
    while pending:
        for _, value in pending.pop().reads():
            if (producer := producers.get(value)) and producer.at_bind and producer not in included:
                included.add(producer)
                pending.append(producer)
    return included


def _segment(
    flow: Dataflow, nodes: list[Node], place: Place, needed: set[Value], updates_in_place: bool
) -> Segment:
    computed = list(itertools.chain.from_iterable(node.outputs for node in nodes if not node.at_bind))
    updates: dict[str, tuple[Value, Value]] = {}
    if updates_in_place:
        inside = set(computed)
        for name, new in flow.writes.items():
            old = flow.state.get(name)
            # The old contents must not be needed afterwards, as they are if an alias of them is fetched.
            if (
                old
                and new in inside
                and old not in needed
                and is_static(old.meta.shape)
                and old.meta.shape == new.meta.shape
            ):
                updates[name] = (old, new)
    still_needed = needed
    if updates:
        kept = {*flow.fetches, *(new for name, new in flow.writes.items() if name not in updates)}
        kept.update(value for node in flow.nodes if is_copy(node) for _, value in node.reads())
        still_needed = kept
    outputs = [value for value in computed if value in still_needed]
    return Segment(place, nodes, outputs, updates, set(flow.state.values()), flow.unwritten())
