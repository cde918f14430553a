"""Decides where each node runs and with which kernel, and where state and literals live."""

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.graph.dtypes import FLOAT32, HALVES
from oarlock.graph.meta import MOST_TRACKED_ELEMENTS, KernelKey
from oarlock.graph.places import HOST, Place
from oarlock.kernels.registry import find_kernel, kernels_of


def place_nodes(flow: Dataflow) -> None:
    """Puts everything on the executor's place, except what `device_guard` moves and what only makes sizes.

    Work on sizes stays on the host if it can be done there without a copy. If its result follows from
    shapes and fed integers by symbolic arithmetic, it is `at_bind` too.
    """
    on_host = {value for value in flow.feeds.values() if value.place.is_host} | flow.constants.keys()
    fed = set(flow.feeds.values())
    shaped: set[Value] = set()
    for node in flow.nodes:
        data = [value for slot, value in node.reads() if slot.use != "metadata"]
        if (
            on_host.issuperset(data)
            and all(map(_is_tiny, node.outputs))
            and not node.definition.has_side_effects
        ):
            on_host.update(node.outputs)
        if not fed.isdisjoint(data):
            fed.update(node.outputs)
        elif any(slot.use == "metadata" or value in shaped for slot, value in node.reads()):
            shaped.update(node.outputs)

    wanted: set[Value] = set()
    for node in reversed(flow.nodes):
        is_wanted = not wanted.isdisjoint(node.outputs)
        is_symbolic = len(node.outputs) == 1 and node.outputs[0].meta.contents is not None
        node.at_bind = is_symbolic and (is_wanted or node.outputs[0] in shaped)
        for_sizes = node.at_bind or (is_wanted and on_host.issuperset(node.outputs))
        node.place = HOST if for_sizes or node.device == "cpu" else flow.place
        wanted.update(
            value
            for slot, value in node.reads()
            if slot.is_read_on_host or (for_sizes and slot.use != "metadata")
        )


def _is_tiny(value: Value) -> bool:
    size = value.meta.size
    return isinstance(size, int) and size <= MOST_TRACKED_ELEMENTS


def select_kernels(flow: Dataflow) -> None:
    for node in flow.nodes:
        select_kernel(node)


def select_kernel(node: Node) -> None:
    """The expected kernel; else, for a 16-bit float, the float32 one; else the same two on the CPU."""
    expected = node.definition.get_expected_kernel_type(
        node.place.backend, node.input_metas(), [output.meta for output in node.outputs]
    )
    dtypes = [expected.dtype, FLOAT32] if expected.dtype in HALVES else [expected.dtype]
    for backend in dict.fromkeys([expected.backend, "cpu"]):
        for dtype in dtypes:
            if found := find_kernel(node.type, KernelKey(backend, expected.layout, dtype)):
                node.key, node.kernel = found
                if backend != expected.backend:
                    node.fallback_reason = f"it has no kernel for {expected}"
                if backend == "cpu":
                    node.place = HOST
                for output in node.outputs:
                    output.put_on(node.place)
                return
    known = "; ".join(sorted(map(str, kernels_of(node.type)))) or "none"
    raise node.explain(NotImplementedError(f"there is no kernel for {expected}. Registered: {known}"))


def place_state(flow: Dataflow) -> None:
    """State and literals live on the device, unless all that read them would rather have them on the host."""
    readers: dict[Value, set[Place]] = {}
    for node in flow.nodes:
        for slot, value in node.reads():
            if slot.use != "metadata":
                readers.setdefault(value, set()).add(node.place if slot.use == "data" else HOST)
    for value in (*flow.state.values(), *flow.constants):
        value.put_on(HOST if readers.get(value) == {HOST} else flow.place)
