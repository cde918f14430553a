"""Checks the dataflow after each pass, and names the pass that broke it.

It runs only if the environment has `OARLOCK_VERIFY=1`, as it does in every test.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from oarlock.executor.compiler.segment import Segment
from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.blocks import owned_blocks
from oarlock.executor.planner.passes.schedule import is_copy, may_have_effects
from oarlock.graph.errors import RULE_ERRORS, origin_of
from oarlock.graph.layouts import layouts_differ
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.registry import kernels_of

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# Each check yields a sentence for every fault that it finds.
_Faults = Iterator[str]


class VerificationError(AssertionError):
    """A pass has left the dataflow invalid. The fault is in Oarlock or a custom op, not in the program."""


class PassRunner:
    """Runs passes on a newly traced dataflow. What a pass establishes must hold after all later ones too."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._is_verifying = os.environ.get("OARLOCK_VERIFY") == "1"
        self._passes: list[str] = []
        self._checks: list[Callable[[Dataflow], _Faults]] = [_check_definitions]
        # Shape rules are slow, so a node is checked again only if it has changed since it was last valid.
        self._valid_as: dict[Node, object] = {}
        self._verify("trace", None)

    def __call__(
        self,
        run_pass: Callable[Concatenate[Dataflow, _Arguments], _Result],
        /,
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> _Result:
        result = run_pass(self._flow, *arguments, **options)
        self._verify(run_pass.__name__, result)
        return result

    def _verify(self, name: str, result: object) -> None:
        if not self._is_verifying:
            return
        # Only the first fault is reported, so each check may rely on those before it.
        if (fault := next(self._faults(name, result), None)) is not None:
            earlier = f" (it ran after {', '.join(self._passes)})" if self._passes else ""
            raise VerificationError(f"pass {name} broke the dataflow: {fault}{earlier}")
        self._passes.append(name)

    def _faults(self, name: str, result: object) -> _Faults:
        flow = self._flow
        for node in flow.nodes:
            if self._valid_as.get(node) != (signature := _signature(node)):
                yield from _check_slots(node)
                yield from _check_metas(node)
                self._valid_as[node] = signature
        if name in _ESTABLISHED_BY:
            self._checks.append(_ESTABLISHED_BY[name])
        for check in self._checks:
            yield from check(flow)
        if name == "schedule":
            assert isinstance(result, list)
            yield from _check_schedule(flow, result)


def _signature(node: Node) -> object:
    """All that the shape rule depends on. Attributes may hold arrays, so they count by identity."""
    inputs = [
        (slot, value.meta.shape, value.meta.dtype, value.meta.contents)
        for slot, values in node.inputs.items()
        for value in values
    ]
    outputs = [(value.meta.shape, value.meta.dtype) for value in node.outputs]
    return node.definition, inputs, outputs, [*map(id, node.attributes.values())], node.attributes


def _described(node: Node) -> str:
    return f"{node.type} (added at {origin_of(node)})"


def _initial_values(flow: Dataflow) -> list[Value]:
    return [*flow.feeds.values(), *flow.state.values(), *flow.constants]


def _all_values(flow: Dataflow) -> list[Value]:
    return _initial_values(flow) + [value for node in flow.nodes for value in node.outputs]


def _check_definitions(flow: Dataflow) -> _Faults:
    """Each value is defined once, and before it is used."""
    defined = set(_initial_values(flow))
    for node in flow.nodes:
        for values in node.inputs.values():
            for value in values:
                if value not in defined:
                    yield f"{_described(node)} reads {value.name}, which is not defined before it"
        for value in node.outputs:
            if value in defined:
                yield f"{_described(node)} defines {value.name} a second time"
            defined.add(value)
    for use, values in (("fetched", flow.fetches), ("written to the scope", list(flow.writes.values()))):
        yield from (f"{value.name} is {use}, but is not defined" for value in values if value not in defined)
    for value, array in flow.constants.items():
        if not _agree(value.meta, held := TensorMeta(array.shape, array.dtype)):
            yield f"the constant {value.name} is {value.meta}, but it holds {held}"


def _check_slots(node: Node) -> _Faults:
    definition = node.definition
    for name in node.inputs.keys() - {slot.name for slot in definition.inputs}:
        yield f"{_described(node)} has an input {name}, which the op does not define"
    for slot in definition.inputs:
        count = len(node.inputs.get(slot.name, ()))
        if not slot.many and count != 1 and not (slot.optional and count == 0):
            yield f"{_described(node)} has {count} values for its input {slot.name}, which takes one"


def _check_metas(node: Node) -> _Faults:
    try:
        inferred, _ = node.definition.infer(node.rule_inputs(), node.attributes)
    except RULE_ERRORS as error:
        yield f"the shape rule refuses {_described(node)}: {error}"
        return
    if len(inferred) != len(node.outputs):
        yield f"{_described(node)} has {len(node.outputs)} outputs, but its shape rule gives {len(inferred)}"
    for value, meta in zip(node.outputs, inferred, strict=False):
        if not _agree(value.meta, meta):
            yield f"{value.name} is {value.meta}, but the shape rule of {_described(node)} gives {meta}"


def _agree(planned: TensorMeta, other: TensorMeta) -> bool:
    """Sizes disagree only if they provably differ, since a rule makes new symbols for data-dependent ones."""
    if (planned.dtype, planned.rank, planned.kind) != (other.dtype, other.rank, other.kind):
        return False
    differences = (one - two for one, two in zip(planned.shape, other.shape, strict=True) if one != two)
    return not any(isinstance(difference, int) for difference in differences)


def _check_dense(flow: Dataflow) -> _Faults:
    for value in _all_values(flow):
        if value.meta.lod_level or value.meta.is_sparse:
            yield f"{value.name} is {value.meta}, which is not dense"


def _check_kernels(flow: Dataflow) -> _Faults:
    for node in flow.nodes:
        if node.key is None:
            if not is_copy(node):  # A device's context makes copies itself.
                yield f"{_described(node)} has no kernel"
        elif node.key not in kernels_of(node.type):
            yield f"{_described(node)} has the kernel key {node.key}, which is not registered"
        elif node.key.backend != node.place.backend:
            yield f"{_described(node)} is on {node.place}, but its kernel is for {node.key.backend}"


def _check_places(flow: Dataflow) -> _Faults:
    yield from (f"{value.name} has no place" for value in _all_values(flow) if value.meta.place is None)


def _check_transforms(flow: Dataflow) -> _Faults:
    """Each input is as its kernel needs it, and fetches and state leave in row-major order."""
    for node in flow.nodes:
        if (key := node.key) is None:
            continue
        for slot, value in node.reads():
            actual = node.definition.get_kernel_type_for_var(slot.name, value.meta, key)
            is_laid_out = not layouts_differ(actual.layout, key.layout, value.meta.rank)
            if actual.backend != key.backend or actual.dtype != key.dtype or not is_laid_out:
                yield f"input {slot.name} of {_described(node)} counts as {actual}, but its kernel is {key}"
            elif slot.is_read_on_host and not value.place.is_host:
                yield f"input {slot.name} of {_described(node)} is read on the host, but is on {value.place}"
    for value in (*flow.fetches, *flow.writes.values()):
        if value.meta.axis_order is not None:
            yield f"{value.name} leaves the plan as {value.meta.layout}, which is not row-major"
    for name, value in flow.writes.items():
        if name in flow.state and value.place is not (home := flow.state[name].place):
            yield f"{name} is kept on {home}, but is written on {value.place}"


def _check_owned_blocks(flow: Dataflow) -> _Faults:
    for node in flow.nodes:
        for name in owned_blocks(node).keys() - node.blocks.keys():
            yield f"{name} of {_described(node)} has no plan"


_ESTABLISHED_BY: dict[str, Callable[[Dataflow], _Faults]] = {
    "decompose": _check_dense,
    "select_kernels": _check_kernels,
    "place_state": _check_places,
    "insert_transforms": _check_transforms,
    "plan_owned_blocks": _check_owned_blocks,
}


def _check_schedule(flow: Dataflow, steps: Sequence[Node | Segment]) -> _Faults:
    """Each node runs once, after what it reads. Size arithmetic runs in every segment that needs it."""
    members = [step.nodes if isinstance(step, Segment) else [step] for step in steps]
    runs = Counter(node for nodes in members for node in nodes)
    for node in flow.nodes:
        if runs[node] != 1 and not node.at_bind:
            yield f"{_described(node)} is scheduled {runs[node]} times"
    for node in runs.keys() - set(flow.nodes):
        yield f"{_described(node)} is scheduled, but is not in the dataflow"

    available = set(_initial_values(flow))
    updated: set[str] = set()
    for step, nodes in zip(steps, members, strict=True):
        inside: set[Value] = set()
        for node in nodes:
            for _, value in node.reads():
                if value not in available and value not in inside:
                    yield f"{_described(node)} is scheduled where {value.name} is not available"
            inside.update(node.outputs)
        available.update(step.outputs)
        if isinstance(step, Segment):
            for node in nodes:
                if not node.at_bind and (node.place is not step.place or node.uncompiled_reason):
                    yield f"{_described(node)} cannot be compiled into a segment on {step.place}"
            # An update in place destroys the old value, and puts the new one straight into the scope.
            available.difference_update(old for old, _ in step.updates.values())
            updated.update(step.updates)
    for value in (*flow.fetches, *(value for name, value in flow.writes.items() if name not in updated)):
        if value not in available:
            yield f"{value.name} is not available after the last step"

    def with_effects(nodes: Sequence[Node]) -> list[Node]:
        return [node for node in nodes if may_have_effects(node)]

    for scheduled, written in zip(with_effects(list(runs)), with_effects(flow.nodes), strict=False):
        if scheduled is not written:
            yield f"{_described(scheduled)} runs before {_described(written)}, but both may have effects"
