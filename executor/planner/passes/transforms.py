"""Compares each input, as its op's rule sees it, with the kernel's key, and inserts what differs."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from oarlock.executor.dataflow import Dataflow, Node, Transform, Value
from oarlock.executor.planner.passes.blocks import loop_places, reads_in_blocks
from oarlock.executor.planner.passes.choices.layouts import free_rank, shares_layout
from oarlock.executor.planner.passes.placement import select_kernel
from oarlock.executor.planner.passes.precision import rounds_input
from oarlock.graph.blocks import BlockOp
from oarlock.graph.definition import Slot, find_definition, is_built_in
from oarlock.graph.dtypes import FLOAT32, HALVES, DType
from oarlock.graph.errors import SourceLine
from oarlock.graph.layer_paths import TOP_LEVEL, Nesting
from oarlock.graph.layouts import AxisOrder, axis_order, layout_name, layouts_differ
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import HOST, Place
from oarlock.kernels.registry import kernels_of

_NOWHERE = SourceLine("<plan>", 0)
_WHY_NO_COPY = {
    "data": "the op's rule exempts it",
    "metadata": "only its shape and dtype are read",
    "scalar": "it is passed by value",
}


@dataclass(eq=False, slots=True)
class InsertedNode(Node):
    """A transform. It `serves` the first node that needs it, or "fetch" or "write-back"."""

    serves: Node | str = field(kw_only=True)


class _Reader(NamedTuple):
    """The op and the input slot that a transform is inserted for."""

    owner: Node | str
    slot: str
    at_bind: bool = False

    @property
    def op(self) -> str:
        return self.owner if isinstance(self.owner, str) else self.owner.type

    @property
    def source(self) -> SourceLine:
        return _NOWHERE if isinstance(self.owner, str) else self.owner.source

    @property
    def nesting(self) -> Nesting:
        return TOP_LEVEL if isinstance(self.owner, str) else self.owner.nesting


def insert_transforms(flow: Dataflow, fetch_place: Place | None, is_owned: bool) -> None:
    """Fetches are brought to `fetch_place`, if there is one, and updated state back to where it lives."""
    inserter = _Inserter(flow, fetch_place, is_owned)
    nodes, flow.nodes = flow.nodes, []
    for node in nodes:
        inserter.add(node)
    for name, value in flow.writes.items():
        home = flow.state[name].place if name in flow.state else None
        flow.writes[name] = inserter.leaving(value, home, _Reader("write-back", name), "it is kept as state")
    flow.fetches = [
        inserter.leaving(
            value,
            HOST if number in flow.host_fetches else fetch_place,
            _Reader("fetch", "X"),
            "it is fetched",
        )
        for number, value in enumerate(flow.fetches)
    ]
    inserter.drop_unread_roundings()


def _why_widened(node: Node, dtype: DType) -> str:
    assert node.key is not None
    if node.float32_reason:
        return node.float32_reason
    has_kernel = node.key._replace(dtype=dtype) in kernels_of(node.type)
    return "an input was computed in float32" if has_kernel else f"there is no {dtype} kernel"


def _why_rounded(node: Node) -> str:
    if node.definition.takes_reduced_precision:
        if node.wanted_precision and node.wanted_precision.dtype == node.precision:
            return node.wanted_precision.reason
        return f"the precision is {node.precision}"
    return (
        f"it is only moved on its way to {node.precision} operands, and a cast here converts the fewest bytes"
    )


def _ignores_dtype(node: Node, slot: Slot, other: Value) -> bool:
    """Whether a built-in op's results keep their dtypes if a metadata input has the dtype of `other`."""
    if not is_built_in(node.definition):
        return False
    inputs = node.rule_inputs()
    inputs[slot.name] = [replace(meta, dtype=other.meta.dtype) for meta in inputs[slot.name]]
    inferred, _ = node.definition.infer(inputs, node.attributes)
    return [meta.dtype for meta in inferred] == [output.meta.dtype for output in node.outputs]


def _wanted_order(node: Node, slot: Slot, meta: TensorMeta, counts_as: str) -> tuple[AxisOrder | None, str]:
    """The order of axes in which a node must get an input whose layout `counts_as` that, and why."""
    assert node.key is not None
    if layouts_differ(counts_as, node.key.layout, meta.rank):
        return axis_order(node.key.layout, meta.rank), f"the kernel reads {node.key.layout}"
    if node.layout is not None and node.layout != meta.layout and shares_layout(node, slot):
        order = axis_order(node.layout, meta.rank)
        # An operand of a lower rank is broadcast as it lies.
        if meta.rank == free_rank(node) and not meta.lies_alike(meta.axis_order, order):
            return order, f"running it in {node.layout} transforms the fewest bytes"
    return meta.axis_order, ""


class _Inserter:
    def __init__(self, flow: Dataflow, fetch_place: Place | None, is_owned: bool) -> None:
        self._flow = flow
        self._readers: Counter[tuple[Value, Place | None]] = Counter(
            (value, HOST if slot.is_read_on_host else node.place)
            for node in flow.nodes
            for slot, value in node.reads()
            if slot.use != "metadata"
        )
        self._readers.update((value, fetch_place) for value in flow.fetches)
        # A value is written once, so one copy serves all its readers and cannot go stale.
        self._copies: dict[tuple[Value, Any], Value] = {}
        # The values that the planner chose to keep on the host. A reader on a device gets them by value, with
        # no copy.
        kept = (*flow.state.values(), *(flow.feeds.values() if is_owned else ()))
        self._sizes = {value for value in kept if value.place.is_host}
        # Maps each 16-bit value that was computed in float32 to that float32 result. A reader that wants
        # float32 takes it, so a pair of casts cancels and the intermediate cannot overflow.
        self._unrounded: dict[Value, Value] = {}
        # The reverse: maps a float32 value, and a 16-bit float, to the value of that dtype that it widens.
        self._narrow: dict[tuple[Value, DType], Value] = {}
        self._roundings: dict[Node, Transform | None] = {}
        self._stored = set(flow.writes.values())

    def add(self, node: Node) -> None:
        expected = node.expected_key()
        assert node.key is not None
        widened = expected.dtype if expected.dtype != node.key.dtype else None
        places, in_blocks = loop_places(node), reads_in_blocks(node)
        required = iter(places[0] if places else ())
        inputs: dict[str, list[Value]] = {name: [] for name in node.inputs}
        for slot, value in node.reads():
            place = next(required, None) if slot.many else None
            if places is None and self._is_copied_for_branches(node, value, in_blocks.get(value)):
                place = node.place
            inputs[slot.name].append(self._transformed_input(node, slot, value, widened, place))
        node.inputs = inputs
        self._flow.nodes.append(node)
        if node.at_bind or (node.place.is_host and node.device != "cpu" and not node.fallback_reason):
            self._sizes.update(node.outputs)
        elif places is not None:
            self._sizes.update(output for output in node.outputs if output.place.is_host)
        if widened is not None:
            self._narrow_outputs(node)
        elif node.precision is not None:
            self._widen_outputs(node)
        if node.definition.only_rounds(node.attributes):
            self._note_rounding(node, None)
        elif node.type == "cast" and self._flow.precision != FLOAT32:
            self._note_widening(node)

    def _transformed_input(
        self, node: Node, slot: Slot, value: Value, widened: DType | None, required: Place | None
    ) -> Value:
        """The value as the node must get it. `required` is its place if it is moved for the node's blocks."""
        expected = node.key
        assert expected is not None
        reader = _Reader(node, slot.name, node.at_bind)
        actual = node.definition.get_kernel_type_for_var(slot.name, value.meta, expected)
        dtype, why_cast = value.meta.dtype, f"the operands are computed in {expected.dtype}"
        if widened is not None and slot.use == "data" and dtype in HALVES:
            dtype, why_cast = FLOAT32, _why_widened(node, widened)
        elif rounds_input(node, slot, value):
            dtype, why_cast = expected.dtype, _why_rounded(node)
            value = self._narrow.get((value, dtype), value)
        elif slot.use == "metadata" and actual.dtype == expected.dtype:
            # Reading a shape must not keep a cast back to float32 alive.
            for half in HALVES:
                if (narrow := self._narrow.get((value, half))) and _ignores_dtype(node, slot, narrow):
                    value, dtype = narrow, half
        elif actual.dtype != expected.dtype:
            dtype = expected.dtype
        if dtype != value.meta.dtype and value in self._unrounded:
            halves = [each in self._unrounded for _, each in node.reads() if each.meta.dtype in HALVES]
            value = value if node.definition.reads_rounded(halves) else self._unrounded[value]
        place, why_move = value.place, node.fallback_reason or f"the kernel runs on {node.place}"
        if slot.is_read_on_host and actual.backend == expected.backend:
            place, why_move = HOST, "it is read on the host"
        elif required is not None and required is not node.place:
            place, why_move = required, "the loop reads it on the host"
        elif actual.backend != expected.backend or required is not None:
            place = node.place
        # A block's own plan records the copies that it makes or avoids.
        if place is not node.place and not (slot.use == "data" and isinstance(node.definition, BlockOp)):
            self._note(
                self._flow.avoided,
                value,
                "place",
                place,
                node.place,
                reader,
                _WHY_NO_COPY.get(slot.use, "it is read on the host"),
            )

        if place is not value.place and value in self._sizes and value.meta.size == 1:
            return self._by_value(value, dtype, place, reader)
        # Readers that want different layouts or dtypes must not each pay for a copy, a 16-bit float must not
        # be widened first only to travel at twice the size, and a device changes a layout faster than a host.
        order, why_reorder = _wanted_order(node, slot, value.meta, actual.layout)
        reorders = order != value.meta.axis_order
        widens = value.meta.dtype in HALVES and dtype != value.meta.dtype
        if self._readers[value, place] > 1 or widens or (reorders and not place.is_host):
            value = self._moved(value, place, reader, why_move)
        if reorders:
            value = self._laid_out(value, order, reader, why_reorder)
        return self._moved(self._cast(value, dtype, reader, why_cast), place, reader, why_move)

    def _is_copied_for_branches(self, node: Node, value: Value, reads: set[str] | None) -> bool:
        """Whether to copy before the branch. Copying inside it is better, unless other nodes copy it too."""
        return (
            reads == {"device"}
            and value.place.is_host
            and not value.meta.is_tiny
            and self._readers[value, node.place] > 1
        )

    def leaving(self, value: Value, place: Place | None, reader: _Reader, reason: str) -> Value:
        """The value as it leaves the plan: on `place`, and row-major, as callers and scopes expect."""
        row_major = self._laid_out(value, None, reader, reason)
        return self._moved(row_major, place or value.place, reader, reason)

    def _laid_out(self, value: Value, order: AxisOrder | None, reader: _Reader, reason: str) -> Value:
        if value.meta.axis_order == order:
            return value
        layout = layout_name(order, value.meta.rank)
        if (value, layout) not in self._copies:
            result = self._copies[value, layout] = value.changed(layout, axis_order=order)
            self._append("transfer_layout", {"X": [value]}, result, {"layout": layout}, reader)
            self._note(self._flow.transforms, value, "layout", value.meta.layout, layout, reader, reason)
        return self._copies[value, layout]

    def _by_value(self, size: Value, dtype: DType, place: Place, reader: _Reader) -> Value:
        """One number that the host knows reaches the device as a kernel argument."""
        self._note(self._flow.avoided, size, "place", size.place, place, reader, _WHY_NO_COPY["scalar"])
        if (size, (dtype, place)) not in self._copies:
            result = size.changed(place, dtype=dtype, contents=None, place=place)
            attributes = {"shape": size.meta.shape, "value": 0, "dtype": dtype}
            self._append("fill_constant", {"ValueTensor": [size]}, result, attributes, reader)
            self._copies[size, (dtype, place)] = result
        return self._copies[size, (dtype, place)]

    def _cast(self, value: Value, dtype: DType, reader: _Reader, reason: str) -> Value:
        if value.meta.dtype == dtype:
            return value
        if (value, (dtype.name, reader.at_bind)) not in self._copies:
            contents = value.meta.contents if reader.at_bind else None
            result = value.changed(dtype, dtype=dtype, contents=contents)
            self._append("cast", {"X": [value]}, result, {"dtype": dtype}, reader).at_bind = reader.at_bind
            self._note(self._flow.transforms, value, "dtype", value.meta.dtype, dtype, reader, reason)
            self._copies[value, (dtype.name, reader.at_bind)] = result
        return self._copies[value, (dtype.name, reader.at_bind)]

    def _moved(self, value: Value, place: Place, reader: _Reader, reason: str) -> Value:
        if value.place is place:
            return value
        constants = self._flow.constants
        if (value, place) not in self._copies and place.is_host and reader.at_bind and value in constants:
            # A literal that sizes follow from is kept on both sides, since a download would wait.
            result = self._copies[value, place] = value.changed(place, place=place)
            constants[result] = constants[value]
        if (value, place) not in self._copies:
            result = value.changed(place, contents=None, place=place)
            self._insert(
                "memcpy", {"X": [value]}, result, {"to_host": place.is_host}, reader, self._flow.place
            )
            self._note(self._flow.transforms, value, "place", value.place, place, reader, reason)
            self._copies[value, place] = result
            self._copies[result, value.place] = value
        return self._copies[value, place]

    def _narrow_outputs(self, node: Node) -> None:
        """Casts back what a float32 kernel computed for a 16-bit op."""
        reader = _Reader(node, "Out")
        for index, (output, computed) in enumerate(zip(list(node.outputs), node.infer()[0], strict=True)):
            if computed.dtype != output.meta.dtype:
                wide = node.outputs[index] = output.changed(computed.dtype, dtype=computed.dtype)
                cast = self._append("cast", {"X": [wide]}, output, {"dtype": output.meta.dtype}, reader)
                reason = _why_widened(node, output.meta.dtype)
                self._note(
                    self._flow.transforms, wide, "dtype", computed.dtype, output.meta.dtype, reader, reason
                )
                self._note_rounding(cast, self._flow.transforms[-1])

    def _widen_outputs(self, node: Node) -> None:
        """Casts back what a node moved in 16 bits. The cast is dropped if every reader takes 16 bits."""
        reader = _Reader(node, "Out")
        for index, (output, moved) in enumerate(zip(list(node.outputs), node.infer()[0], strict=True)):
            if moved.dtype != output.meta.dtype:
                narrow = node.outputs[index] = output.changed(moved.dtype, dtype=moved.dtype)
                cast = self._append("cast", {"X": [narrow]}, output, {"dtype": FLOAT32}, reader)
                reason = "a reader moves it in float32, which converts the fewest bytes"
                self._note(self._flow.transforms, narrow, "dtype", moved.dtype, FLOAT32, reader, reason)
                self._roundings[cast] = self._flow.transforms[-1]
                self._narrow[output, moved.dtype] = narrow

    def _note_widening(self, cast: Node) -> None:
        """If the program widens a tensor that has the precision's dtype, rounding that gives the tensor."""
        (narrow,), (wide,) = cast.inputs["X"], cast.outputs
        if narrow.meta.dtype == self._flow.precision and wide.meta.dtype == FLOAT32:
            self._roundings[cast], self._narrow[wide, narrow.meta.dtype] = None, narrow

    def _note_rounding(self, cast: Node, transform: Transform | None) -> None:
        (exact,), (rounded,) = cast.inputs["X"], cast.outputs
        self._roundings[cast] = transform
        if rounded not in self._stored:  # Whatever reads state sees the value that the scope gets.
            self._unrounded[rounded] = exact

    def drop_unread_roundings(self) -> None:
        flow = self._flow
        if not self._roundings:
            return
        read, unread = {*flow.fetches, *flow.writes.values()}, set()
        for node in reversed(flow.nodes):
            if node in self._roundings and node.outputs[0] not in read:
                unread.add(node)
            else:
                read.update(value for _, value in node.reads())
        notes = {id(self._roundings[node]) for node in unread}
        flow.nodes = [node for node in flow.nodes if node not in unread]
        flow.transforms = [each for each in flow.transforms if id(each) not in notes]

    def _append(
        self,
        op_type: str,
        inputs: dict[str, list[Value]],
        result: Value,
        attributes: dict[str, Any],
        reader: _Reader,
    ) -> Node:
        node = self._insert(op_type, inputs, result, attributes, reader, result.place)
        select_kernel(node)
        return node

    def _insert(
        self,
        op_type: str,
        inputs: dict[str, list[Value]],
        result: Value,
        attributes: dict[str, Any],
        reader: _Reader,
        place: Place,
    ) -> Node:
        node = InsertedNode(
            find_definition(op_type),
            inputs,
            [result],
            attributes,
            reader.source,
            nesting=reader.nesting,
            place=place,
            serves=reader.owner,
        )
        self._flow.nodes.append(node)
        return node

    @staticmethod
    def _note(
        log: list[Transform], value: Value, kind: str, source: Any, target: Any, reader: _Reader, reason: str
    ) -> None:
        log.append(
            Transform(
                value.variable,
                kind,
                source,
                target,
                reader.op,
                reader.slot,
                reason,
                value.meta,
                reader.nesting,
            )
        )
