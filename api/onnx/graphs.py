"""Building a program from an ONNX model, node by node."""

import itertools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.scope import Scope
from oarlock.graph import builder
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.errors import suggest
from oarlock.graph.variable import Variable
from oarlock.importing.model import Model, constant
from oarlock.importing.problems import MOST_RANK, ModelError, NeedsValueError, UnsupportedModelError, blaming
from oarlock.importing.table import Importer
from oarlock.onnx.nodes import (
    OLDEST_OPSET,
    Attribute,
    Context,
    Survey,
    attribute_value,
    describe,
    in_running_order,
    op_name,
    opsets_of,
)
from oarlock.onnx.reading import DTYPES, ModelFile, array_of, dtype_of, onnx
from oarlock.onnx.table import Subgraph

# None stands for an input that is left out, and for what could not be built.
Names: TypeAlias = MutableMapping[str, Variable | None]
ELEMENT_TYPES = {dtype: number for number, dtype in DTYPES.items()}


class InputsNeededError(UnsupportedModelError):
    """The model could be loaded if the values of `inputs` were known."""

    def __init__(self, model: Model, inputs: set[str]) -> None:
        super().__init__(model.title, model.missing)
        self.inputs = inputs
        self.args = (f"{self.args[0]}. Fix the inputs {sorted(inputs)} with shapes= or constants=",)


class _NotBuiltError(NotImplementedError):
    """A node reads the result of one that was refused."""


def import_model(
    file: ModelFile, scope: Scope, shapes: Mapping[str, Sequence[int | None]], constants: Mapping[str, Array]
) -> list[Any]:
    proto, model = file.proto, Model(file.title, scope)
    declared = [each.name for each in proto.graph.input]
    if stranger := next((name for name in (*shapes, *constants) if name not in declared), None):
        raise ValueError(f"{file.title} has no input {stranger!r}{suggest(stranger, declared)}")
    functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
    context = Context(file.path, opsets_of(proto), functions)
    with model.building():
        if not proto.graph.output or not context.opsets:
            raise ModelError("it has no outputs or no opset: it is cut short, or not an ONNX model")
        if (
            not OLDEST_OPSET
            <= (opset := context.opsets.get("", OLDEST_OPSET))
            <= onnx.defs.onnx_opset_version()
        ):
            model.missing[
                f"opset {opset} (opsets {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} can be read)"
            ] += 1
            model.refuse_if_incomplete()
        Survey(model.missing).add(proto.graph, context)
        return _Builder(model, proto.graph).build(context, shapes, constants)


class _Builder:
    def __init__(self, model: Model, graph: onnx.GraphProto) -> None:
        self._model, self._graph = model, graph
        self._needed_inputs: set[str] = set()
        # Some exporters write every weight as a Constant node. In other models those really are constants.
        self._constants_are_weights = not any(
            DTYPES.get(each.data_type) in FLOATS for each in graph.initializer
        )

    def build(
        self, context: Context, shapes: Mapping[str, Sequence[int | None]], constants: Mapping[str, Array]
    ) -> list[Any]:
        model, graph, names = self._model, self._graph, dict[str, Variable | None]()
        # Old models list their weights among the inputs too.
        weights = {each.name for each in graph.initializer} - shapes.keys() - constants.keys()
        for value in graph.input:
            if value.name not in weights:
                self._attempt(
                    names, [value.name], f"input {value.name!r}", "", self._input, value, shapes, constants
                )
        feeds = [each for each in names.values() if each is not None and each.is_data]
        self._add_initializers(graph, names, context)
        for number, node in in_running_order(graph.node):
            with model.at_node(number, str(node.name).strip("/").rpartition("/")[0]):
                self._attempt(
                    names,
                    node.output,
                    describe(node),
                    f"{op_name(node)} with ",
                    self._node,
                    node,
                    names,
                    context,
                )
        if self._needed_inputs:
            raise InputsNeededError(model, self._needed_inputs)
        model.refuse_if_incomplete()
        with blaming("the outputs"):
            return model.finish(feeds, [self._output(names, each.name) for each in graph.output])

    def _attempt(
        self, names: Names, outputs: Sequence[str], what: str, prefix: str, build: Any, *arguments: Any
    ) -> None:
        """Goes on after what is unsupported, so that one message can list it all."""
        try:
            with blaming(what):
                results = build(*arguments)
        except NotImplementedError as error:
            results = [None] * len(outputs)
            if not isinstance(error, _NotBuiltError):
                self._model.missing[prefix + str(error).partition("\n")[0]] += 1
            if isinstance(error, NeedsValueError):
                self._needed_inputs |= error.feeds
        names.update(zip(outputs, results, strict=False))

    def _input(
        self,
        value: onnx.ValueInfoProto,
        shapes: Mapping[str, Sequence[int | None]],
        constants: Mapping[str, Array],
    ) -> list[Variable]:
        if (kind := value.type.WhichOneof("value")) != "tensor_type":
            raise NotImplementedError(f"inputs of {kind or 'no type'}".replace("_", " "))
        tensor = value.type.tensor_type
        dtype = dtype_of(tensor.elem_type)
        if value.name in constants:
            return [constant(np.asarray(constants[value.name], dtype))]
        if value.name not in shapes and not tensor.HasField("shape"):
            raise NeedsValueError("an input whose rank is", {value.name})
        # Sizes that have the same name are not taken to be equal, since exporters reuse names freely.
        declared = (each.dim_value if each.HasField("dim_value") else None for each in tensor.shape.dim)
        shape = [None if size is None or size < 0 else size for size in shapes.get(value.name, declared)]
        return [self._model.feed(value.name, shape, dtype)]

    def _add_initializers(self, graph: onnx.GraphProto, names: Names, context: Context) -> None:
        def build(tensor: onnx.TensorProto) -> list[Variable]:
            array = array_of(tensor, context.path)
            is_weight = array.dtype in FLOATS and array.ndim and graph is self._graph
            return [self._model.parameter(tensor.name, array) if is_weight else constant(array)]

        if graph.sparse_initializer:
            self._model.missing["sparse initializers"] += 1
            names.update(dict.fromkeys(each.values.name for each in graph.sparse_initializer))
        for tensor in graph.initializer:
            if tensor.name not in names or graph is not self._graph:
                self._attempt(names, [tensor.name], f"initializer {tensor.name!r}", "", build, tensor)

    def _output(self, names: Names, name: str) -> Variable:
        variable = _read(names, name)
        if variable.name != name and not variable.block.has_var(name):
            self._model.name(variable := variable.clone(), name)
        return variable

    def _node(self, node: onnx.NodeProto, names: Names, context: Context) -> list[Variable | None]:
        meaning, attributes = context.meaning(node), context.attributes(node)
        # Inside a function, an input that the call left out is not among the names.
        inputs = [
            _read(names, name) if name and names.get(name, True) is not _LEFT_OUT else None
            for name in node.input
        ]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if meaning is None:
            raise (
                _NotBuiltError if context.depth == 0 else NotImplementedError(f"op {op_name(node)} inside it")
            )
        earlier = len(builder.current_block().vars)
        if isinstance(meaning, Importer):
            values = {name: self._attribute(each, names, context) for name, each in attributes.items()}
            if unsupported := next(meaning.unsupported(values), None):
                raise (
                    _NotBuiltError
                    if context.depth == 0
                    else NotImplementedError(f"{unsupported} of a {op_name(node)} inside it")
                )
            if self._is_weight(node, values, context):
                return [self._model.parameter(node.output[0], values["value"])]
            results = meaning(
                *inputs, attributes=values, opset=context.version(node), outputs=len(node.output)
            )
        else:
            function = (
                meaning
                if isinstance(meaning, onnx.FunctionProto)
                else _definition(meaning, node, inputs, context)
            )
            results = self._call(function, inputs, context.inside(function, node))
        if any(
            name and (index >= len(results) or results[index] is None)
            for index, name in enumerate(node.output)
        ):
            raise NotImplementedError(f"{len(node.output)} outputs")
        if any(each is not None and each.ndim > MOST_RANK for each in results):
            raise ValueError(f"its result has more than {MOST_RANK} axes")
        if context.depth == 0:
            self._name_results(node, results, earlier)
        return results

    def _is_weight(self, node: onnx.NodeProto, values: Mapping[str, Any], context: Context) -> bool:
        is_candidate = self._constants_are_weights and context.depth == 0 and op_name(node) == "Constant"
        return (
            is_candidate
            and list(values) == ["value"]
            and values["value"].dtype in FLOATS
            and values["value"].size > 1
        )

    def _name_results(self, node: onnx.NodeProto, results: Sequence[Variable | None], earlier: int) -> None:
        """Only those that the node made: a result may be one of its inputs."""
        variables = builder.current_block().vars
        made = set(itertools.islice(reversed(variables.values()), len(variables) - earlier))
        for name, result in zip(node.output, results, strict=False):
            if name and result in made and not result.persistable:
                made.remove(result)
                self._model.name(result, name)

    def _attribute(self, attribute: onnx.AttributeProto, names: Names, context: Context) -> Any:
        if attribute.type == Attribute.GRAPH:
            return _Subgraph(self, attribute.g, names, context.inside())
        return attribute_value(attribute, context.path)

    def add_nodes(self, nodes: Sequence[onnx.NodeProto], names: Names, context: Context) -> None:
        for _, node in in_running_order(nodes):
            with blaming(describe(node)):
                names.update(zip(node.output, self._node(node, names, context), strict=False))

    def _call(
        self, function: onnx.FunctionProto, inputs: Sequence[Variable | None], context: Context
    ) -> list[Variable | None]:
        if len(inputs) > len(function.input):
            raise ValueError(f"it has {len(inputs)} inputs, but its function takes {len(function.input)}")
        names: dict[str, Any] = dict.fromkeys(function.input, _LEFT_OUT)
        names.update(
            (name, each) for name, each in zip(function.input, inputs, strict=False) if each is not None
        )
        self.add_nodes(function.node, names, context)
        return [None if (result := names.get(name)) is _LEFT_OUT else result for name in function.output]

    def add_graph(
        self, graph: onnx.GraphProto, inputs: Sequence[Variable], outer: Names, context: Context
    ) -> list[Variable]:
        if len(inputs) != len(graph.input):
            raise ValueError(f"its graph takes {len(graph.input)} inputs, but is given {len(inputs)}")
        names: Names = ChainMap({}, outer)
        self._add_initializers(graph, names, context)
        names.update(zip((each.name for each in graph.input), inputs, strict=True))
        self.add_nodes(graph.node, names, context)
        return [_read(names, each.name) for each in graph.output]


_LEFT_OUT: Any = object()


def _read(names: Names, name: str) -> Variable:
    if names.get(name, _LEFT_OUT) is _LEFT_OUT:
        raise ValueError(f"nothing makes {name!r}")
    if (variable := names[name]) is None:
        raise _NotBuiltError
    return variable


class _Subgraph(Subgraph):
    def __init__(self, owner: _Builder, graph: onnx.GraphProto, names: Names, context: Context) -> None:
        self._owner, self._graph, self._names, self._context = owner, graph, names, context
        self.input_count, self.output_count = len(graph.input), len(graph.output)

    def __call__(self, inputs: Sequence[Variable]) -> list[Variable]:
        return self._owner.add_graph(self._graph, inputs, self._names, self._context)


def _definition(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Variable | None], context: Context
) -> onnx.FunctionProto:
    """The standard's own definition of an op by other ops, with the defaults of its attributes."""
    call = onnx.helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
    for name, attribute in context.attributes(node).items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    is_fixed, version = not schema.has_context_dependent_function, context.version(node)
    versions = (
        schema.function_opset_versions if is_fixed else schema.context_dependent_function_opset_versions
    )
    chosen = max((each for each in versions if each <= version), default=min(versions))
    if is_fixed:
        serialized = schema.get_function_with_opset_version(chosen)
    else:
        types = [
            onnx.TypeProto()
            if each is None
            else onnx.helper.make_tensor_type_proto(
                ELEMENT_TYPES[each.dtype], [None if size < 0 else size for size in each.shape]
            )
            for each in (*inputs, *[None] * (len(node.input) - len(inputs)))
        ]
        serialized = schema.get_context_dependent_function_with_opset_version(
            chosen, call.SerializeToString(), [each.SerializeToString() for each in types]
        )
    function = onnx.FunctionProto.FromString(serialized)
    if not function.node:
        raise ValueError("the standard does not define it for these inputs and attributes")
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.name
    )
    return function
