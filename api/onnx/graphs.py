"""From an ONNX model to a program: its opset, its inputs and its outputs."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from oarlock.arguments import Array
from oarlock.graph.dtypes import BOOL, FLOAT32, INT64
from oarlock.graph.errors import suggest
from oarlock.graph.known_sizes import decides_shapes
from oarlock.graph.loaded import Container, Defaults
from oarlock.graph.program import Program, Variable
from oarlock.graph.sizes import is_size_name
from oarlock.importing.loading import ReadModel
from oarlock.importing.model import Model, constant
from oarlock.importing.problems import ModelError, NeedsValueError, UnsupportedModelError, blaming
from oarlock.onnx.building import GraphBuilder, Names
from oarlock.onnx.containers import Form, Operand, flattened, form_of, rebuilt
from oarlock.onnx.nodes import OLDEST_OPSET, Context, Survey, opsets_of
from oarlock.onnx.reading import ModelFile, dtype_of, onnx

Shapes: TypeAlias = Mapping[str, Sequence[int | None]]
# Older files had to list every initializer among the inputs, so that says nothing of what will be fed.
FIRST_IR_WITH_DEFAULTS = 4


class InputsNeededError(UnsupportedModelError):
    """The model could be loaded if the shapes or values of `inputs` were known.

    `declared` has a variable for each input. Those in `rankless` have no declared rank, and are 0-d there.
    """

    def __init__(self, model: Model, inputs: set[str], feeds: Sequence[Variable]) -> None:
        super().__init__(model.title, model.missing)
        self.inputs, self.problem = inputs, self.args[0]
        self.declared = {each.name: each for each in model.program.list_vars() if each.is_data}
        self.rankless = self.declared.keys() - {each.name for each in feeds}
        self.args = (f"{self.problem}. Fix the inputs {sorted(inputs)} with shapes= or constants=",)


def import_model(file: ModelFile, model: Model, shapes: Shapes, constants: Mapping[str, Array]) -> ReadModel:
    graph = file.proto.graph
    declared = [each.name for each in graph.input]
    if stranger := next((name for name in (*shapes, *constants) if name not in declared), None):
        raise ValueError(f"{file.title} has no input {stranger!r}{suggest(stranger, map(str, declared))}")
    # Ops that come from no node, such as constants, also get the file as their source line. With the caller's
    # line, each call site would get a different program and miss the plan cache.
    with model.building(), model.at_node(0), blaming("its graph"):
        context = _surveyed(file, model)
        graphs, names = GraphBuilder(model, graph), Names()
        initializers = {each.name: tuple(each.dims) for each in graph.initializer}
        model.reserve([*declared, *initializers, *(name for node in graph.node for name in node.output)])
        # An initializer that is an input too is that input's default.
        given = shapes.keys() | constants.keys()
        defaults = {
            each.name: each for each in graph.input if each.name in initializers and each.name not in given
        }
        containers: dict[str, Container] = {}
        feeds: list[Variable] = []
        for value in graph.input:
            if value.name not in defaults:
                with graphs.attempting(f"input {value.name!r}", names, [value.name]):
                    names.define([value.name], [_input(model, value, shapes, constants, containers)])
                    if value.name not in constants:
                        feeds.append(model.program.global_block().vars[value.name])
        graphs.add_initializers(graph, names, context, file.detached)
        if file.proto.ir_version >= FIRST_IR_WITH_DEFAULTS:
            # Integer defaults may still become constants: most are sizes and axes, which help the compiler.
            values = (names.own.get(name) for name in defaults)
            model.replaceable = {
                each for each in values if isinstance(each, Variable) and each.dtype.kind not in "iu"
            }
        graphs.add_nodes(graph.node, names, context)
        if graphs.needed_inputs:
            raise InputsNeededError(model, graphs.needed_inputs, feeds)
        model.refuse_if_incomplete()
        outputs = dict.fromkeys(each.name for each in graph.output)
        fetches: dict[str, Variable] = {}
        for name in outputs:
            operand = names[name]
            with graphs.attempting(f"output {name!r}", names, [], "an output that is {}"):
                fetches[name] = _output(model, operand, name, containers)
        model.refuse_if_incomplete()
        held = (name for each in containers.values() for name in (each.shapes, each.presence) if name)
        companions = [model.program.global_block().vars[name] for name in held]
        read = model.finish(feeds, [fetches[each.name] for each in graph.output], companions)
    feedable: dict[str, tuple[int, ...] | None] = {}
    for name, value in defaults.items():
        if not _can_be_fed(read.program, name):
            feedable[name] = None
        elif declared_shape(value) != initializers[name]:
            feedable[name] = initializers[name]
    if feedable or containers or model.assumptions.made:
        guesses = model.assumptions.reversed_keys if model.assumptions.made else None
        read.program.defaults = Defaults(feedable, reversed_guesses=guesses, containers=containers)
    return read


def _can_be_fed(program: Program, name: str) -> bool:
    variable = program.global_block().named(name)
    return variable is not None and name not in program.built_in_names and not decides_shapes(variable)


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int | None, ...] | None:
    """The shape with None for each unknown size, or None if the rank is unknown."""
    if not (tensor := value.type.tensor_type).HasField("shape"):
        return None
    # Sizes that have the same name are not taken to be equal, since exporters reuse names freely.
    return tuple(
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else None
        for each in tensor.shape.dim
    )


def _surveyed(file: ModelFile, model: Model) -> Context:
    """Lists every unsupported op and attribute in `model.missing`, and returns the main graph's context."""
    proto, newest = file.proto, onnx.defs.onnx_opset_version()
    functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
    context = Context(file.path, opsets_of(proto), functions)
    if not proto.graph.output or not context.opsets:
        raise ModelError("it has no outputs or no opset: it is cut short, or not an ONNX model")
    if not OLDEST_OPSET <= (opset := context.opsets.get("", newest)) <= newest:
        advice = "; a newer onnx package may add later ones" if opset > newest else ""
        model.missing[f"opset {opset} (opsets {OLDEST_OPSET} to {newest} can be read{advice})"] += 1
        model.refuse_if_incomplete()
    Survey(model.missing).add(proto.graph, context)
    return context


def _input(
    model: Model,
    value: onnx.ValueInfoProto,
    shapes: Shapes,
    constants: Mapping[str, Array],
    containers: dict[str, Container],
) -> Operand:
    """For a sequence, `shapes` has the shape of its elements. It adds what it finds to `containers`."""
    name, kind = value.name, value.type
    if is_optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if is_list := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    if not (is_optional or is_list):
        return _tensor_input(model, value, shapes, constants)
    if not kind.HasField("tensor_type"):
        raise NotImplementedError("inputs that are sequences or optionals of anything but tensors")
    if name in constants:
        raise ValueError("only a tensor can be given in constants=")
    dtype = dtype_of(kind.tensor_type.elem_type)
    if (shape := shapes.get(name, declared_shape(onnx.ValueInfoProto(type=kind)))) is None:
        model.feed(name, [], dtype)
        raise NeedsValueError("an input whose rank is", {name})
    form = Form(
        is_list, is_optional, dtype, tuple(None if size is None or size < 0 else size for size in shape)
    )
    containers[name] = container = _container(name, form)
    variables = [model.feed(name, [None] if is_list else form.sizes, dtype)]
    if container.shapes:
        variables.append(model.feed(container.shapes, [None, len(shape)], INT64))
    if container.presence:
        variables.append(model.feed(container.presence, [], BOOL))
    return rebuilt(form, iter(variables))


def _container(name: str, form: Form) -> Container:
    shapes, presence = (
        f"{name}@shapes" if form.is_list else None,
        f"{name}@presence" if form.is_optional else None,
    )
    return Container(shapes, presence, form.sizes)


def _output(model: Model, operand: Operand, name: str, containers: dict[str, Container]) -> Variable:
    """The variable that is fetched. A sequence or an optional is added to `containers`."""
    if isinstance(operand, Variable):
        return model.output(operand, name)
    form = form_of(operand)
    # Any dtype serves for what never has an element.
    form = form._replace(dtype=FLOAT32) if form.dtype is None else form
    container = containers.setdefault(name, _container(name, form))
    pairs = zip(
        flattened(operand, form), filter(None, (name, container.shapes, container.presence)), strict=True
    )
    variables = [model.output(variable, each) for variable, each in pairs]
    return variables[0]


def _tensor_input(
    model: Model, value: onnx.ValueInfoProto, shapes: Shapes, constants: Mapping[str, Array]
) -> Variable:
    if (kind := value.type.WhichOneof("value")) is None:
        raise ValueError("it has no type")
    if kind != "tensor_type":
        raise NotImplementedError(f"inputs of {kind}".replace("_", " "))
    dtype = dtype_of(value.type.tensor_type.elem_type)
    if value.name in constants:
        model.name(variable := constant(np.asarray(constants[value.name], dtype)), value.name)
        return variable
    if (shape := shapes.get(value.name, declared_shape(value))) is None:
        model.feed(value.name, [], dtype)
        raise NeedsValueError("an input whose rank is", {value.name})
    names = _size_names(value) if len(value.type.tensor_type.shape.dim) == len(shape) else {}
    sizes = [names.get(axis) if size is None or size < 0 else size for axis, size in enumerate(shape)]
    return model.feed(value.name, sizes, dtype)


def _size_names(value: onnx.ValueInfoProto) -> dict[int, str]:
    """By axis, the names that can stand in a formula. One that several axes share is only a placeholder."""
    names = [each.dim_param for each in value.type.tensor_type.shape.dim]
    return {axis: name for axis, name in enumerate(names) if is_size_name(name) and names.count(name) == 1}
