"""Resolving and ordering ONNX nodes, and surveying a whole model for unsupported ops and attributes."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from oarlock.graph.program import Variable
from oarlock.importing.problems import MOST_NESTING, MOST_NODES, ModelError, blaming
from oarlock.importing.table import Importer
from oarlock.onnx import ops  # noqa: F401 (fills the table)
from oarlock.onnx.ops.microsoft.refused import advice_for
from oarlock.onnx.reading import ELEMENT_TYPES, array_of, onnx
from oarlock.onnx.table import Subgraph, imports

Attribute = onnx.AttributeProto
Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto
# An `onnx.defs.OpSchema`, whose type stubs lack most of its fields.
Schema: TypeAlias = Any
# Before this, broadcasting and several attributes had other rules.
OLDEST_OPSET = 7
# How many nodes of a cycle an error names.
_MOST_NAMED = 5


@dataclass(frozen=True)
class Context:
    """The environment of a node: the model's opsets and functions, and the enclosing function call.

    `arguments` are the attributes of that call. If the node is not from the file but from the standard's
    function body for some op, `defining` names that op.
    """

    path: Path | None
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    depth: int = 0
    defining: str = ""

    def inside(
        self,
        function: onnx.FunctionProto | None = None,
        call: onnx.NodeProto | None = None,
        is_standard: bool = False,
    ) -> "Context":
        """The context for a subgraph, or for the body of `function` as `call` calls it."""
        if self.depth >= MOST_NESTING:
            raise ModelError(
                f"its graphs and functions call themselves, or nest more than {MOST_NESTING} deep"
            )
        opsets, arguments, defining = self.opsets, self.arguments, self.defining
        if function is not None and call is not None:
            opsets = {**opsets, **opsets_of(function)}
            arguments = {each.name: each for each in function.attribute_proto} | self.attributes(call)
            defining = defining or (op_name(call) if is_standard else "")
        return Context(self.path, opsets, self.functions, arguments, self.depth + 1, defining)

    def attributes(self, node: onnx.NodeProto) -> dict[str, onnx.AttributeProto]:
        return {
            each.name: self.arguments[each.ref_attr_name] if each.ref_attr_name else each
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in self.arguments
        }

    def version(self, node: onnx.NodeProto) -> int:
        if (domain := _domain(node.domain)) not in self.opsets:
            if domain == "com.microsoft":
                return 1  # It has no other version, and ONNX Runtime's optimizer may leave it undeclared.
            raise ValueError(f"the model imports no opset for its domain {domain!r}")
        return self.opsets[domain]

    def meaning(self, node: onnx.NodeProto) -> Importer | onnx.FunctionProto | Schema | None:
        """What implements the node: the model's function, else our importer, else the standard's function."""
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return function
        if importer := imports.find(op_name(node), self.version(node)):
            return importer
        try:
            schema: Schema = onnx.defs.get_schema(node.op_type, self.version(node), _domain(node.domain))
        except onnx.defs.SchemaError:
            return None
        return schema if schema.has_function or schema.has_context_dependent_function else None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in owner.opset_import}


def op_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else str(node.op_type)


def describe(node: onnx.NodeProto) -> str:
    return f"{op_name(node)} node {node.name or next(iter(node.output), '')!r}"


def attribute_value(attribute: onnx.AttributeProto, path: Path | None) -> Any:
    """The attribute as a Python value or an array. Graphs are handled by the caller."""
    if attribute.type == Attribute.TENSOR:
        return array_of(attribute.t, path)
    if attribute.type == Attribute.STRING:
        return attribute.s.decode()
    if attribute.type == Attribute.STRINGS:
        return tuple(each.decode() for each in attribute.strings)
    if attribute.type == Attribute.TYPE_PROTO:
        return attribute.tp
    if attribute.type in (Attribute.INTS, Attribute.FLOATS):
        return tuple(attribute.ints if attribute.type == Attribute.INTS else attribute.floats)
    if attribute.type in (Attribute.INT, Attribute.FLOAT):
        return attribute.i if attribute.type == Attribute.INT else attribute.f
    raise NotImplementedError(
        f"attribute {attribute.name}, a {Attribute.AttributeType.Name(attribute.type).lower()}"
    )


def standard_definition(
    schema: Schema, node: onnx.NodeProto, inputs: Sequence[Variable | None], context: Context
) -> onnx.FunctionProto:
    """The function into which the standard decomposes an op, with the defaults of its attributes."""
    call = onnx.helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
    for name, attribute in context.attributes(node).items():
        if name not in schema.attributes:
            continue  # The survey has listed it.
        if attribute.type != (wanted := schema.attributes[name].type).value:
            raise TypeError(f"its attribute {name} must be of type {wanted.name}")
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    padded = [*inputs, *[None] * (len(node.input) - len(inputs))]
    _check_call(schema, call, padded)
    function = onnx.FunctionProto()
    function.ParseFromString(_serialized_body(schema, call, padded, context.version(node)))
    if not function.node:
        raise ValueError("the standard does not define it for these inputs and attributes")
    defaults = (each.default_value for each in schema.attributes.values())
    function.attribute_proto.extend(each for each in defaults if each.name)
    return function


def _check_call(schema: Schema, call: onnx.NodeProto, inputs: Sequence[Variable | None]) -> None:
    """Validates a call, since the native code in `onnx` that generates function bodies does not."""
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise ValueError(f"it takes {schema.min_input} to {schema.max_input} inputs, but has {len(inputs)}")
    if not schema.min_output <= len(call.output) <= schema.max_output:
        raise ValueError(f"it cannot have {len(call.output)} outputs")
    for formal, given in zip(schema.inputs, inputs, strict=False):
        if given is None and formal.option.name != "Optional":
            raise ValueError(f"its input {formal.name!r} is missing")
    present = {each.name for each in call.attribute}
    if absent := [name for name, each in schema.attributes.items() if each.required and name not in present]:
        raise ValueError(f"it needs the attributes {absent}")


def _serialized_body(
    schema: Schema, call: onnx.NodeProto, inputs: Sequence[Variable | None], version: int
) -> Any:
    def latest(versions: Sequence[int]) -> int:
        return max((each for each in versions if each <= version), default=min(versions))

    if not schema.has_context_dependent_function:
        return schema.get_function_with_opset_version(latest(schema.function_opset_versions))
    types = [b"" if each is None else _type_of(each).SerializeToString() for each in inputs]
    return schema.get_context_dependent_function_with_opset_version(
        latest(schema.context_dependent_function_opset_versions), call.SerializeToString(), types
    )


def _type_of(variable: Variable) -> onnx.TypeProto:
    shape = [None if size < 0 else size for size in variable.shape]
    return onnx.helper.make_tensor_type_proto(ELEMENT_TYPES[variable.dtype], shape)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and the names that its subgraphs take from outside."""
    yield from node.input
    for attribute in node.attribute:
        if attribute.type == Attribute.GRAPH:
            graph = attribute.g
            own = {each.name for each in (*graph.input, *graph.initializer)}
            own.update(each.values.name for each in graph.sparse_initializer)
            own.update(name for inner in graph.node for name in inner.output)
            inner_reads = (name for inner in graph.node for name in _reads(inner))
            yield from (
                name for name in (*inner_reads, *(each.name for each in graph.output)) if name not in own
            )


def _without_absent_outputs(node: onnx.NodeProto) -> onnx.NodeProto:
    """The node without trailing outputs named "", which mark optional outputs as absent.

    Split is exempt, because its number of outputs is the number of parts.
    """
    if not any(node.output) or node.output[-1] or op_name(node) == "Split":
        return node
    trimmed = copy.copy(node)
    while not trimmed.output[-1]:
        trimmed.output.pop()
    return trimmed


def in_running_order(nodes: Sequence[onnx.NodeProto]) -> list[tuple[int, onnx.NodeProto]]:
    """The nodes in topological order, each with its position in the file. Some tools write them unsorted.

    The file's order is kept wherever possible. Trailing optional outputs that have no name are removed.
    """
    nodes = [_without_absent_outputs(node) for node in nodes]
    writers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if writers.setdefault(name, number) != number:
                raise ModelError(f"two nodes both make {name!r}")
    sources = {
        number: {writers[name] for name in _reads(node) if name in writers}
        for number, node in enumerate(nodes)
    }
    if all(source < number for number in sources for source in sources[number]):
        return list(enumerate(nodes))
    # Importing networkx is slow, so a file that is already sorted does not pay for it.
    import networkx

    graph = networkx.from_dict_of_lists(sources, networkx.DiGraph).reverse()
    try:
        return [(number, nodes[number]) for number in networkx.lexicographical_topological_sort(graph)]
    except networkx.NetworkXUnfeasible:
        cycle = [describe(nodes[number]) for number in next(networkx.simple_cycles(graph))]
    more = f" and {len(cycle) - _MOST_NAMED:,} more" if len(cycle) > _MOST_NAMED else ""
    raise ModelError(f"its graph has a cycle, through {', '.join(cycle[:_MOST_NAMED])}{more}")


def _check_reads_of_subgraphs(body: Body) -> None:
    """Raises if a subgraph reads an undefined name.

    A subgraph's other errors may be deferred until it runs, but this one means that the file is damaged.
    """
    owners = [node for node in body.node if any(each.type == Attribute.GRAPH for each in node.attribute)]
    if not owners:
        return
    defined = {"", *(name for node in body.node for name in node.output)}
    if isinstance(body, onnx.FunctionProto):
        defined.update(body.input)
    else:
        defined.update(each.name for each in (*body.input, *body.initializer))
        defined.update(each.values.name for each in body.sparse_initializer)
    for node in owners:
        if unknown := [name for name in _reads(node) if name not in defined]:
            raise ModelError(f"{describe(node)}: nothing makes {unknown[0]!r}")


class Survey:
    """Counts every op and attribute that has no importer, in subgraphs and functions too."""

    def __init__(self, missing: Counter[str]) -> None:
        self._missing, self._nodes = missing, 0

    def add(self, body: Body, context: Context) -> None:
        """Surveys the main graph or a function body."""
        _check_reads_of_subgraphs(body)
        self._add_nodes(body, context)

    def _add_nodes(self, body: Body, context: Context) -> None:
        self._nodes += len(body.node) + 1
        if self._nodes > MOST_NODES:
            raise ModelError(f"with its functions written out it has more than {MOST_NODES:,} nodes")
        for node in body.node:
            with blaming(describe(node)):
                self._add_node(node, context)

    def _add_node(self, node: onnx.NodeProto, context: Context) -> None:
        meaning, values = context.meaning(node), dict[str, Any]()
        if isinstance(meaning, onnx.FunctionProto):
            self.add(meaning, context.inside(meaning, node))
            return
        for name, attribute in context.attributes(node).items():
            if attribute.type == Attribute.GRAPH:
                self._add_nodes(attribute.g, context.inside())
                values[name] = Subgraph()
            elif meaning is not None:
                try:
                    # Tensors may be large, and are read once, later.
                    values[name] = (
                        np.empty(0)
                        if attribute.type == Attribute.TENSOR
                        else attribute_value(attribute, None)
                    )
                except NotImplementedError as error:
                    self._missing[f"{op_name(node)} with {error}"] += 1
        if meaning is None:
            self._missing[f"op {op_name(node)}{advice_for(op_name(node))}"] += 1
        elif isinstance(meaning, Importer):
            for what in meaning.unsupported(values):
                self._missing[f"{op_name(node)} with {what}"] += 1
        else:
            self._missing.update(
                f"{op_name(node)} with attribute {name}" for name in values.keys() - meaning.attributes.keys()
            )
