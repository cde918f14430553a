"""Analyses of owned blocks: which of their results are unused, and which values they need on the host."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import count

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.graph.blocks import BlockOp
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import HOST, Place
from oarlock.graph.program import Block, Operator
from oarlock.kernels.backend import backend_of


def owned_blocks(owner: Node | Operator) -> dict[str, Block]:
    return {name: each for name, each in owner.attributes.items() if isinstance(each, Block)}


def drop_unread_results(flow: Dataflow) -> None:
    """Drops the block results that nothing reads, such as the values that a loop saves for a gradient."""
    owners = [node for node in flow.nodes if isinstance(node.definition, BlockOp)]
    if not owners:
        return
    read = {
        *flow.fetches,
        *flow.writes.values(),
        *(value for node in flow.nodes for _, value in node.reads()),
    }
    for node in owners:
        assert isinstance(node.definition, BlockOp)
        steering, carried = node.definition.steering_results, node.definition.carried_count(node.inputs)
        kept = [index for index, value in enumerate(node.outputs) if index < carried or value in read]
        positions = [*range(steering), *(steering + index for index in kept)]
        node.outputs = [node.outputs[index] for index in kept]
        node.attributes = dict(node.attributes) | {
            name: block.edited(
                block.arguments, block.ops, [block.results[position] for position in positions]
            )
            for name, block in owned_blocks(node).items()
        }


@dataclass
class BlockUse:
    """How a block uses its arguments, by position.

    `reads` says where each is read: on the "host", on the "device", both or neither. `counters` are the small
    integer arguments that the host reads and can update without the device. `host_results` are the results
    that are yielded on the host: the condition, and whatever is computed from counters and shapes alone.
    """

    reads: list[set[str]]
    counters: set[int]
    host_results: set[int]


def block_uses(owner: Node | Operator) -> dict[str, BlockUse]:
    definition = owner.definition
    if not isinstance(definition, BlockOp):
        return {}
    carried = definition.carried_count(owner.inputs)
    blocks = owned_blocks(owner)
    return {name: _use_of(block, definition.steering_results, carried) for name, block in blocks.items()}


def _reads_of_passed(owner: Node | Operator) -> dict[int, set[str]]:
    """Where any of its blocks reads each input that it passes to them, by position."""
    reads: dict[int, set[str]] = defaultdict(set)
    for name, use in block_uses(owner).items():
        for position, places in zip(owner.attributes[name].positions or count(), use.reads, strict=False):
            reads[position].update(places)
    return reads


def _is_small_integer(meta: TensorMeta) -> bool:
    return meta.is_tiny and meta.dtype not in FLOATS


def _known_on_host(block: Block, arguments: set[int]) -> set[str]:
    """The variables that follow from these arguments and from shapes by arithmetic on a few numbers."""
    known = {block.arguments[position].name for position in arguments}
    unknown: set[str] = set()
    for op in block.ops:
        data = (
            name
            for slot in op.inputs
            if op.definition.slot(slot).use != "metadata"
            for name in op.input(slot)
        )
        is_small = all(meta.is_tiny for meta in op.output_metas)
        if is_small and known.issuperset(data) and not (op.blocks or op.definition.has_side_effects):
            known.update(op.output_arg_names)
        else:
            known.difference_update(op.output_arg_names)
            unknown.update(op.output_arg_names)
    return known - unknown


def _use_of(block: Block, steering: int, carried: int) -> BlockUse:
    names, results = [each.name for each in block.arguments], [each.name for each in block.results]
    following = dict(enumerate(results[steering : steering + carried]))
    small = {position for position, each in enumerate(block.arguments) if _is_small_integer(each.meta)}
    known = _known_on_host(block, small)
    while lost := {position for position in small & following.keys() if following[position] not in known}:
        small -= lost
        known = _known_on_host(block, small)
    inner = {op: _reads_of_passed(op) for op in block.ops if op.blocks}
    counters: set[int] = set()
    while True:
        on_host = {*results[:steering], *(following[position] for position in counters & following.keys())}
        reads = _reads(block, inner, known, on_host)
        found = {position for position in small if "host" in reads.get(names[position], ())}
        if found <= counters:
            break
        counters |= found
    yielded = _known_on_host(block, counters)
    host_results = {*range(steering), *(steering + position for position in counters & following.keys())}
    host_results.update(
        position
        for position in range(steering + carried, len(results))
        if results[position] in yielded and _is_small_integer(block.results[position].meta)
    )
    return BlockUse([reads.get(name, set()) for name in names], counters, host_results)


def _reads(
    block: Block, inner: dict[Operator, dict[int, set[str]]], known: set[str], on_host: set[str]
) -> dict[str, set[str]]:
    """Where each variable is read, given those that are wanted on the host at the block's end."""
    reads = {name: {"host"} for name in on_host}
    for op in reversed(block.ops):
        stays = op.device == "cpu" or any(
            name in known and "host" in reads.get(name, ()) for name in op.output_arg_names
        )
        position = 0
        for slot in op.definition.inputs:
            for name in op.input(slot.name):
                places = reads.setdefault(name, set())
                if slot.many and op.blocks:
                    places.update(inner[op][position])
                    position += 1
                elif slot.use != "metadata":
                    places.add("device" if slot.use == "data" and not stays else "host")
    return reads


def reads_in_blocks(node: Node) -> dict[Value, set[str]]:
    """For each input that the node passes to its blocks, where any of those reads it."""
    reads: dict[Value, set[str]] = {}
    for name, use in block_uses(node).items():
        for value, places in zip(node.passed_to(name), use.reads, strict=True):
            reads.setdefault(value, set()).update(places)
    return reads


def loop_places(node: Node) -> tuple[list[Place | None], list[Place]] | None:
    """For a loop: where each argument must be before it starts (None: anywhere), and each result's place."""
    definition = node.definition
    if not isinstance(definition, BlockOp) or not definition.repeats:
        return None
    (use,), (body,) = block_uses(node).values(), owned_blocks(node).values()
    carried, first_captured = (
        definition.carried_count(node.inputs),
        len(use.reads) - len(node.inputs["Input"]),
    )
    is_driven = not backend_of(node.place).runs_blocks(definition)
    arguments: list[Place | None] = []
    for position, (reads, argument) in enumerate(zip(use.reads, body.arguments, strict=True)):
        if position in use.counters:
            arguments.append(HOST)
        elif (
            carried <= position < first_captured
            and argument.meta.size == 1
            and (is_driven or "host" in reads)
        ):
            arguments.append(None)  # Its one element can be passed by value from the host.
        else:
            arguments.append(node.place if position < first_captured or "device" in reads else None)
    return arguments, [
        HOST if position in use.host_results else node.place for position in range(len(body.results))
    ]
