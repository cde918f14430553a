"""From an ONNX model to a program: its opset, its inputs and its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock.arguments import Array
from oarlock.graph.errors import suggest
from oarlock.graph.variable import Variable
from oarlock.importing.model import Model, constant
from oarlock.importing.problems import ModelError, NeedsValueError, UnsupportedModelError, blaming
from oarlock.onnx.building import GraphBuilder, Names
from oarlock.onnx.nodes import OLDEST_OPSET, Context, Survey, opsets_of
from oarlock.onnx.reading import ModelFile, dtype_of, onnx

Shapes: TypeAlias = Mapping[str, Sequence[int | None]]


class InputsNeededError(UnsupportedModelError):
    """The model could be loaded if the shapes or values of `inputs` were known.

    `declared` has all its inputs. Those that are `rankless` stand there without axes.
    """

    def __init__(self, model: Model, inputs: set[str], feeds: Sequence[Variable]) -> None:
        super().__init__(model.title, model.missing)
        self.inputs, self.problem = inputs, self.args[0]
        self.declared = {each.name: each for each in model.program.list_vars() if each.is_data}
        self.rankless = self.declared.keys() - {each.name for each in feeds}
        self.args = (f"{self.problem}. Fix the inputs {sorted(inputs)} with shapes= or constants=",)


def import_model(file: ModelFile, model: Model, shapes: Shapes, constants: Mapping[str, Array]) -> list[Any]:
    graph = file.proto.graph
    declared = [each.name for each in graph.input]
    if stranger := next((name for name in (*shapes, *constants) if name not in declared), None):
        raise ValueError(f"{file.title} has no input {stranger!r}{suggest(stranger, map(str, declared))}")
    # Ops that come from no node, such as constants, name the file too, so that all callers get one program.
    with model.building(), model.at_node(0, ""), blaming("its graph"):
        context = _surveyed(file, model)
        graphs, names = GraphBuilder(model, graph), Names()
        # Old models list their weights among the inputs too.
        weights = {each.name for each in graph.initializer} - shapes.keys() - constants.keys()
        for value in graph.input:
            if value.name not in weights:
                with graphs.attempting(f"input {value.name!r}", names, [value.name]):
                    names.define([value.name], [_input(model, value, shapes, constants)])
        feeds = [each for each in names.own.values() if each is not None and each.is_data]
        graphs.add_initializers(graph, names, context, file.weights)
        graphs.add_nodes(graph.node, names, context)
        if graphs.needed_inputs:
            raise InputsNeededError(model, graphs.needed_inputs, feeds)
        model.refuse_if_incomplete()
        return model.finish(feeds, [_output(model, names[each.name], each.name) for each in graph.output])


def _surveyed(file: ModelFile, model: Model) -> Context:
    """The context of the main graph, once every op and attribute that we lack is listed."""
    proto, newest = file.proto, onnx.defs.onnx_opset_version()
    functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
    context = Context(file.path, opsets_of(proto), functions)
    if not proto.graph.output or not context.opsets:
        raise ModelError("it has no outputs or no opset: it is cut short, or not an ONNX model")
    if not OLDEST_OPSET <= (opset := context.opsets.get("", newest)) <= newest:
        model.missing[f"opset {opset} (opsets {OLDEST_OPSET} to {newest} can be read)"] += 1
        model.refuse_if_incomplete()
    Survey(model.missing).add(proto.graph, context)
    return context


def _input(
    model: Model, value: onnx.ValueInfoProto, shapes: Shapes, constants: Mapping[str, Array]
) -> Variable:
    if (kind := value.type.WhichOneof("value")) is None:
        raise ValueError("it has no type")
    if kind != "tensor_type":
        raise NotImplementedError(f"inputs of {kind}".replace("_", " "))
    tensor = value.type.tensor_type
    dtype = dtype_of(tensor.elem_type)
    if value.name in constants:
        return constant(np.asarray(constants[value.name], dtype))
    if value.name not in shapes and not tensor.HasField("shape"):
        model.feed(value.name, [], dtype)
        raise NeedsValueError("an input whose rank is", {value.name})
    # Sizes that have the same name are not taken to be equal, since exporters reuse names freely.
    declared = (each.dim_value if each.HasField("dim_value") else None for each in tensor.shape.dim)
    shape = [None if size is None or size < 0 else size for size in shapes.get(value.name, declared)]
    return model.feed(value.name, shape, dtype)


def _output(model: Model, variable: Variable, name: str) -> Variable:
    """Under its own name, although it may be an input, a weight or another output too."""
    if variable.name != name and not variable.block.has_var(name):
        model.name(variable := variable.clone(), name)
    return variable
