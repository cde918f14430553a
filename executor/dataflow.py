"""The planner's IR: a list of nodes in running order, in which every value is assigned exactly once."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from oarlock.graph.definition import OpDefinition, Slot
from oarlock.graph.dtypes import FLOAT32, FLOATS, HALVES, DType
from oarlock.graph.errors import RULE_ERRORS, SourceLine, op_error
from oarlock.graph.layer_paths import TOP_LEVEL, Nesting
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.places import HOST, Place
from oarlock.graph.precision import WantedPrecision
from oarlock.graph.program import Block, CallSite
from oarlock.kernels.context import HostArray
from oarlock.kernels.registry import Kernel, kernels_of


@dataclass(eq=False, slots=True)
class Value:
    """One version of a variable, or a transformed copy of it, which `suffix` tells apart."""

    variable: str
    meta: TensorMeta
    suffix: str = ""

    @property
    def name(self) -> str:
        return self.variable + self.suffix

    def changed(self, label: object, **changes: Any) -> "Value":
        return Value(self.variable, replace(self.meta, **changes), f"{self.suffix}@{label}")

    @property
    def place(self) -> Place:
        assert self.meta.place is not None, f"{self.name} has not been placed"
        return self.meta.place

    def put_on(self, place: Place) -> None:
        self.meta = self.meta.on(place)


@dataclass(eq=False, slots=True)
class Node:
    """An op of the program, or one that the planner added. The passes fill in the fields with defaults."""

    definition: OpDefinition
    inputs: dict[str, list[Value]]
    outputs: list[Value]
    attributes: Mapping[str, Any]
    source: SourceLine
    device: str | None = None
    nesting: Nesting = TOP_LEVEL
    role: str = "forward"
    call_site: CallSite | None = None
    wanted_precision: WantedPrecision | None = None
    place: Place = HOST
    # Whether it is arithmetic on sizes, which a compiled segment evaluates once, when it is bound to shapes.
    at_bind: bool = False
    key: KernelKey | None = None
    # The 16-bit float that its float32 inputs are rounded to, by the executor's precision. A node that
    # multiplies still gives float32 results.
    precision: DType | None = None
    # Why a node that could multiply 16-bit operands does so in float32 on its place.
    float32_reason: str | None = None
    # The layout that was chosen for it, if its kernel and its op's rules leave that free.
    layout: str | None = None
    fallback_reason: str | None = None
    uncompiled_reason: str | None = None
    # The `Plan` of each block that the op owns, by attribute name. That class is defined above this module.
    blocks: dict[str, Any] = field(default_factory=dict)
    # If those blocks are compiled into its segment: the inputs whose elements they read as sizes.
    read_as_sizes: Collection[Value] = ()
    # Whether it is, or its blocks hold, the check of an assumption. It then runs even if nothing reads it.
    is_guard: bool = False
    # If its `blocks` rest on assumptions: the plans that need none, which the host drives if a guard fails.
    exact_blocks: dict[str, Any] = field(default_factory=dict)

    @property
    def type(self) -> str:
        return self.definition.name

    @property
    def name_scope(self) -> str:
        return self.nesting.name_scope

    @property
    def layer(self) -> str:
        """The attribute path of the layer that made it, or its node's name in a model's file, or ""."""
        return self.nesting.layer

    @property
    def kernel(self) -> Kernel:
        assert self.key is not None, f"{self.type} has no kernel yet"
        return kernels_of(self.type)[self.key]

    @property
    def title(self) -> str:
        """The op's name in an error. A gradient op has the line of the op that it differentiates."""
        return f"{self.type} (in a gradient)" if self.role == "backward" else self.type

    def reads(self) -> Iterator[tuple[Slot, Value]]:
        for slot in self.definition.inputs:
            for value in self.inputs.get(slot.name, ()):
                yield slot, value

    def needs_at_bind(self, slot: Slot, value: Value) -> bool:
        """Whether a segment with this node can be bound only once that input's elements are known."""
        return (
            bool(slot.attribute) or (self.at_bind and slot.use != "metadata") or value in self.read_as_sizes
        )

    def passed_to(self, block: str) -> Sequence[Value]:
        """The inputs that become the arguments of the block in that attribute."""
        owned: Block = self.attributes[block]
        if owned.positions is None:
            return [value for slot, value in self.reads() if slot.many]
        return owned.taken(self.inputs["Input"])

    def captured_by(self, block: str) -> Sequence[Value]:
        """The last of those inputs, which are the same in every iteration."""
        owned: Block = self.attributes[block]
        return owned.taken(self.inputs.get("Input", ()))

    def literals(self) -> dict[Value, HostArray]:
        """The constants of its blocks."""
        return {value: array for plan in self.blocks.values() for value, array in plan.flow.constants.items()}

    def input_metas(self, metas: Mapping[Value, TensorMeta] | None = None) -> dict[str, list[TensorMeta]]:
        """The inputs' metas by slot: the planned ones, or those in `metas` if it is given."""
        return {
            slot: [value.meta if metas is None else metas[value] for value in values]
            for slot, values in self.inputs.items()
        }

    def expected_key(self) -> KernelKey:
        """The kernel that its op's rule asks for, under its `precision`."""
        inputs = self.input_metas()
        if self.precision is not None:
            inputs = _retyped(inputs, FLOATS, self.precision)
        outputs = [output.meta for output in self.outputs]
        return self.definition.get_expected_kernel_type(self.place.backend, inputs, outputs)

    def rule_inputs(self, metas: Mapping[Value, TensorMeta] | None = None) -> dict[str, list[TensorMeta]]:
        """`input_metas` for the shape rule, which is not told that a matmul's operands are rounded."""
        inputs = self.input_metas(metas)
        if self.precision is not None and self.definition.takes_reduced_precision:
            return _retyped(inputs, HALVES, FLOAT32)
        return inputs

    def infer(
        self, metas: Mapping[Value, TensorMeta] | None = None
    ) -> tuple[list[TensorMeta], dict[str, Any]]:
        try:
            outputs, attributes = self.definition.infer(self.rule_inputs(metas), self.attributes)
        except RULE_ERRORS as error:
            raise self.explain(error, metas) from None
        for index, output in enumerate(self.outputs):
            if output.meta.axis_order:
                outputs[index] = replace(outputs[index], axis_order=output.meta.axis_order)
        return outputs, attributes

    def explain(self, error: Exception, metas: Mapping[Value, TensorMeta] | None = None) -> Exception:
        inputs = (
            f"{slot.name} = {value.name}: {(metas or {}).get(value, value.meta)}"
            for slot, value in self.reads()
        )
        return op_error(error, self.title, inputs, self.source, self.nesting)


def _retyped(
    inputs: Mapping[str, Sequence[TensorMeta]], sources: Collection[DType], target: DType
) -> dict[str, list[TensorMeta]]:
    return {
        slot: [replace(meta, dtype=target) if meta.dtype in sources else meta for meta in metas]
        for slot, metas in inputs.items()
    }


class Transform(NamedTuple):
    """A change of `var`'s layout, dtype or place (`kind`), made, or avoided, for input `slot` of `op`."""

    var: str
    kind: str
    source: Any
    target: Any
    op: str
    slot: str
    reason: str
    meta: TensorMeta
    # That of `op`.
    nesting: Nesting = TOP_LEVEL


class LevelFeed(NamedTuple):
    """One level of the LoD of the caller's feed number `feed`. `part` is a field of `graph.kinds.Level`."""

    feed: int
    level: int
    part: str


class FetchedParts(NamedTuple):
    """The extra fetches of a result that is not dense: a LoD's lengths, or SelectedRows' row numbers.

    `height` is None for a LoD tensor. It and `absent` are those of `graph.kinds.SparseRows`.
    """

    positions: range
    height: int | None
    absent: bool


@dataclass
class Dataflow:
    """`state` is read from the scope before the nodes run, and `writes` go to it after them.

    The caller's own feeds and fetches come first, and then those that `level_feeds` and `fetched_parts` list.
    """

    place: Place
    feeds: dict[str, Value] = field(default_factory=dict)
    state: dict[str, Value] = field(default_factory=dict)
    constants: dict[Value, HostArray] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    fetches: list[Value] = field(default_factory=list)
    writes: dict[str, Value] = field(default_factory=dict)
    # The dtype in which float32 matmuls and their like take their operands, where the place can.
    precision: DType = FLOAT32
    # In a loop's body: the positions of the fetches that are wanted on the host.
    host_fetches: Collection[int] = ()
    # In an owned block: the arguments that are literals, or state that the whole plan does not write.
    fixed_feeds: set[Value] = field(default_factory=set)
    level_feeds: dict[str, LevelFeed] = field(default_factory=dict)
    fetched_parts: dict[int, FetchedParts] = field(default_factory=dict)
    # For `static.compare`: the position among the fetches of each variable that it watches.
    watched: dict[str, int] = field(default_factory=dict)
    # How often each rewrite rule fired.
    rewrites: Counter[str] = field(default_factory=Counter)
    # The transforms that were inserted, and the copies that the ops' rules made needless.
    transforms: list[Transform] = field(default_factory=list)
    avoided: list[Transform] = field(default_factory=list)

    def unwritten(self) -> set[Value]:
        """The values that stay the same from run to run, unless something else writes the scope."""
        state = (value for name, value in self.state.items() if name not in self.writes)
        return {*self.constants, *state, *self.fixed_feeds}
