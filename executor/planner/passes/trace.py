"""Converts a block to dataflow: drops dead ops, and gives each write a value of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.graph.errors import origin_of
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import Place
from oarlock.graph.program import Block, Operator, Variable


def trace(
    block: Block, place: Place, feeds: Mapping[str, TensorMeta], fetches: Sequence[Variable]
) -> Dataflow:
    """Shapes are inferred again, since a feed may replace any variable and may hold sizes."""
    flow = Dataflow(place)
    for name, meta in feeds.items():
        if meta.lod_level:
            # The row count stays a symbol, so that no result inherits the LoD because its size is equal.
            meta = replace(meta, shape=(block.vars[name].meta.shape[0], *meta.shape[1:]))
        holds_sizes = meta.can_hold_sizes and meta.place is not None and meta.place.is_host
        flow.feeds[name] = Value(
            name, replace(meta, contents=meta.unknown_contents(name) if holds_sizes else None)
        )
    current = dict(flow.feeds)
    # A fed temporary replaces what the program would compute for it.
    replaced = {name for name in feeds if name in block.vars and not _is_input(block.vars[name])}
    operators = _needed_operators(block, fetches, replaced)
    _require_feeds(operators, fetches, feeds)

    def read(variable: Variable) -> Value:
        if variable.name not in current:
            current[variable.name] = flow.state[variable.name] = Value(
                variable.name, TensorMeta(variable.meta.shape, variable.dtype)
            )
        return current[variable.name]

    for operator in operators:
        inputs = {slot: [read(each) for each in variables] for slot, variables in operator.inputs.items()}
        node = Node(
            operator.definition,
            inputs,
            [],
            operator.attributes,
            operator.source,
            operator.device,
            operator.nesting,
            operator.role,
            operator.call_site,
            operator.wanted_precision,
        )
        flow.nodes.append(node)
        for variable, meta in zip(operator.outputs, node.infer()[0], strict=True):
            node.outputs.append(value := Value(variable.name, meta))
            if variable.name not in replaced:
                current[variable.name] = value
            if variable.persistable:
                flow.writes[variable.name] = value
    flow.fetches = [read(variable) for variable in fetches]
    return flow


def _is_input(variable: Variable) -> bool:
    return variable.is_data or variable.persistable


def _needed_operators(block: Block, fetches: Sequence[Variable], replaced: set[str]) -> list[Operator]:
    """The ops that the fetches, the last write of each piece of state and the side effects depend on."""
    needed = {variable.name for variable in fetches}
    needed.update(name for name, variable in block.vars.items() if variable.persistable)
    kept = []
    for operator in reversed(block.ops):
        written = [name for name in operator.output_arg_names if name in needed and name not in replaced]
        if written or has_side_effects(operator):
            kept.append(operator)
            needed.difference_update(written)
            needed.update(operator.input_arg_names)
    return kept[::-1]


def has_side_effects(operator: Operator | Node) -> bool:
    blocks = (each for each in operator.attributes.values() if isinstance(each, Block))
    owned = (each for block in blocks for each in block.ops)
    return operator.definition.has_side_effects or any(map(has_side_effects, owned))


def drop_unread(flow: Dataflow) -> set[Value]:
    """Dead-code elimination. Returns the values that are still read."""
    needed = {*flow.fetches, *flow.writes.values()}
    kept = []
    for node in reversed(flow.nodes):
        if not needed.isdisjoint(node.outputs) or has_side_effects(node):
            kept.append(node)
            needed.update(value for _, value in node.reads())
    flow.nodes = kept[::-1]
    flow.constants = {value: array for value, array in flow.constants.items() if value in needed}
    return needed


def _require_feeds(
    operators: Sequence[Operator], fetches: Sequence[Variable], feeds: Mapping[str, TensorMeta]
) -> None:
    defined = set(feeds)
    missing: dict[Variable, str] = {}

    def note(variables: Sequence[Variable], reader: str | Operator) -> None:
        for variable in variables:
            if variable.name not in defined and not variable.persistable:
                user = (
                    reader
                    if isinstance(reader, str)
                    else f"op {reader.type} reads (added at {origin_of(reader)})"
                )
                missing.setdefault(variable, f"\n  {variable!r}, which {user}")

    for operator in operators:
        note(operator.input_variables, operator)
        defined.update(operator.output_arg_names)
    note(fetches, "is fetched")
    if missing:
        example = ", ".join(f"{variable.name!r}: ..." for variable in missing)
        trains = any(operator.role == "optimize" for operator in operators)
        raise ValueError(
            f"a feed is missing; add feed={{{example}}}. The run needs:{''.join(missing.values())}"
            + (
                "\nThis program also trains; to only evaluate, run its clone(for_test=True)."
                if trains
                else ""
            )
        )
