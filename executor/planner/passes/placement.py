"""Decides where each node runs and with which kernel, and where state and literals live."""

from collections.abc import Collection

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.blocks import loop_places, reads_in_blocks
from oarlock.executor.planner.passes.precision import keep_weights_narrow, only_moves_data, why_not_reduced
from oarlock.executor.planner.passes.trace import has_side_effects
from oarlock.graph.blocks import BlockOp
from oarlock.graph.dtypes import FLOAT32, HALVES
from oarlock.graph.meta import KernelKey
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.places import HOST, Place
from oarlock.kernels.registry import find_kernel, kernels_of


def place_nodes(flow: Dataflow) -> None:
    """Puts everything on the executor's place, except what `device_guard` moves and what only makes sizes.

    Work on sizes, and on scalars that are passed by value, stays on the host if it can be done there
    without a copy. A size that follows from shapes and fed integers by symbolic arithmetic is `at_bind`.
    """
    counters, on_host = _computable_on_host(flow)
    shaped = _following_from_shapes(flow)
    # A counter that is read on the host lives there, so its update belongs there as well.
    updates: set[Value] = set()
    while True:
        read = _place_backwards(flow, on_host, shaped, updates)
        kept = {name: value for name, value in counters.items() if value in read}
        more = {flow.writes[name] for name in kept if name in flow.writes}
        if more <= updates:
            break
        updates |= more
    for value in kept.values():
        value.put_on(HOST)


def _computable_on_host(flow: Dataflow) -> tuple[dict[str, Value], set[Value]]:
    """The counters (one-integer state that the host can update), and the values that it can compute alone."""
    counters = {
        name: value
        for name, value in flow.state.items()
        # The random state always stays on the executor's place, where numbers are drawn.
        if value.meta.can_hold_sizes and value.meta.size == 1 and name != RANDOM_STATE
    }
    while True:
        on_host = {value for value in flow.feeds.values() if value.place.is_host}
        on_host.update(flow.constants, counters.values())
        levels = {flow.feeds[name] for name in flow.level_feeds}
        for node in flow.nodes:
            data = [value for slot, value in node.reads() if slot.use != "metadata"]
            if data and levels.issuperset(data):
                levels.update(node.outputs)
            if (
                on_host.issuperset(data)
                and all(output.meta.is_tiny or output in levels for output in node.outputs)
                and not has_side_effects(node)
                and not (isinstance(node.definition, BlockOp) and node.definition.repeats)
            ):
                on_host.update(node.outputs)
        kept = {name: value for name, value in counters.items() if flow.writes.get(name, value) in on_host}
        if len(kept) == len(counters):
            return counters, on_host
        counters = kept


def _following_from_shapes(flow: Dataflow) -> set[Value]:
    """The values that depend on some tensor's shape and on no feed's elements."""
    fed = set(flow.feeds.values())
    shaped: set[Value] = set()
    for node in flow.nodes:
        if any(value in fed for slot, value in node.reads() if slot.use != "metadata"):
            fed.update(node.outputs)
        elif any(slot.use == "metadata" or value in shaped for slot, value in node.reads()):
            shaped.update(node.outputs)
    return shaped


def _place_backwards(
    flow: Dataflow, on_host: set[Value], shaped: set[Value], updates: set[Value]
) -> set[Value]:
    """Places the nodes, readers first, and returns the values that are read on the host."""
    sizes: set[Value] = set()
    # Scalars that are wanted on the host. Unlike sizes they must not be `at_bind`, or each new value would
    # cost a bind.
    scalars = {*updates, *(flow.fetches[position] for position in flow.host_fetches)}
    levels = (parts.positions for parts in flow.fetched_parts.values() if parts.height is None)
    scalars.update(flow.fetches[position] for positions in levels for position in positions)
    for node in reversed(flow.nodes):
        is_size = not sizes.isdisjoint(node.outputs)
        is_symbolic = len(node.outputs) == 1 and node.outputs[0].meta.contents is not None
        node.at_bind = is_symbolic and (is_size or node.outputs[0] in shaped)
        is_wanted = is_size or not scalars.isdisjoint(node.outputs)
        stays = node.at_bind or (is_wanted and on_host.issuperset(node.outputs))
        node.place = HOST if stays or node.device == "cpu" else flow.place
        in_blocks = reads_in_blocks(node)
        for slot, value in node.reads():
            if slot.is_read_on_host and isinstance(node.definition, BlockOp):
                scalars.add(value)
            elif slot.is_read_on_host:
                sizes.add(value)
            elif stays and slot.use != "metadata":
                (sizes if is_size or node.at_bind else scalars).add(value)
            elif slot.use == "scalar" or _is_for_the_host(node, in_blocks.get(value, ())):
                scalars.add(value)
    return sizes | scalars


def _is_for_the_host(owner: Node, reads: Collection[str]) -> bool:
    """A loop's counter starts on the host even if kernels read it too, since they take it by value."""
    repeats = isinstance(owner.definition, BlockOp) and owner.definition.repeats
    return "host" in reads and (repeats or "device" not in reads)


def select_kernels(flow: Dataflow) -> None:
    keep_weights_narrow(flow)
    # The 16-bit values that are computed in float32, and that their readers get unrounded.
    wide: set[Value] = set()
    stored = set(flow.writes.values())
    between = _moves_before_arithmetic(flow, stored)
    for node in flow.nodes:
        reads_wide = node in between and any(
            value in wide for slot, value in node.reads() if slot.use == "data"
        )
        is_widened = select_kernel(node, prefers_float32=reads_wide)
        if is_widened or node.definition.only_rounds(node.attributes):
            wide.update(each for each in node.outputs if each.meta.dtype in HALVES and each not in stored)
        if (places := loop_places(node)) is not None:
            for output, place in zip(reversed(node.outputs), reversed(places[1]), strict=False):
                output.put_on(place)


def _moves_before_arithmetic(flow: Dataflow, stored: Collection[Value]) -> set[Node]:
    """The nodes that only move 16-bit elements, on their way to an op that computes with them.

    Moving them in float32 on their way to the scope would gain nothing, and might widen a whole table.
    """
    found: set[Node] = set()
    computed_with: set[Value] = set()
    for node in reversed(flow.nodes):
        halves = [value for slot, value in node.reads() if value.meta.dtype in HALVES and slot.use == "data"]
        if halves and only_moves_data(node):
            # A cast to another dtype has no such results, and counts as arithmetic.
            results = [each for each in node.outputs if each.meta.dtype == halves[0].meta.dtype]
            if results and not any(each in computed_with and each not in stored for each in results):
                continue
            found.add(node)
        computed_with.update(halves)
    return found


def select_kernel(node: Node, prefers_float32: bool = False) -> bool:
    """Picks the expected kernel; else, for a 16-bit float, the float32 one; else one of those on the CPU.

    Returns whether it is a float32 kernel in place of a 16-bit one.
    """
    expected = node.expected_key()
    dtypes = [expected.dtype]
    if expected.dtype in HALVES:
        if node.definition.takes_reduced_precision and node.precision is None:
            node.float32_reason = node.float32_reason or why_not_reduced(node, expected.dtype)
        dtypes.insert(0 if prefers_float32 or node.float32_reason else 1, FLOAT32)
    for backend in dict.fromkeys([expected.backend, "cpu"]):
        for dtype in dtypes:
            if found := find_kernel(node.type, KernelKey(backend, expected.layout, dtype)):
                node.key = found
                if node.precision is not None and dtype != expected.dtype:
                    node.precision, node.float32_reason = None, f"there is no {expected.dtype} kernel"
                    return select_kernel(node)
                if backend != expected.backend:
                    node.fallback_reason = f"it has no kernel for {expected}"
                if backend == "cpu":
                    node.place = HOST
                for output in node.outputs:
                    output.put_on(node.place)
                return dtype != expected.dtype
    known = "; ".join(sorted(map(str, kernels_of(node.type)))) or "none"
    advice = f"add one with register_kernel({node.type!r}, {expected.backend!r}, [{expected.dtype.name!r}])"
    raise node.explain(
        NotImplementedError(f"there is no kernel for {expected}; {advice}. Registered: {known}")
    )


def place_state(flow: Dataflow) -> None:
    """State and literals live on the device, unless all that read them would rather have them on the host."""
    readers: dict[Value, set[Place]] = {}
    for node in flow.nodes:
        in_blocks = reads_in_blocks(node)
        for slot, value in node.reads():
            if slot.use != "metadata":
                on_host = slot.use != "data" or in_blocks.get(value) == {"host"}
                readers.setdefault(value, set()).add(HOST if on_host else node.place)
    for value in (*flow.state.values(), *flow.constants):
        if value.meta.place is None:
            value.put_on(HOST if readers.get(value) == {HOST} else flow.place)
