"""Building the ops for the nodes of an ONNX graph, its subgraphs and its functions."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from oarlock.arguments import Array
from oarlock.graph import builder
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.program import Variable
from oarlock.importing.assumptions import naming
from oarlock.importing.model import Model, constant, current_model
from oarlock.importing.problems import MOST_NODES, MOST_RANK, ModelError, NeedsValueError, blaming
from oarlock.importing.table import Importer
from oarlock.onnx.containers import Operand, as_tensor
from oarlock.onnx.layers import nesting_of
from oarlock.onnx.nodes import (
    Attribute,
    Context,
    attribute_value,
    describe,
    in_running_order,
    op_name,
    standard_definition,
)
from oarlock.onnx.ops.narrow_weights import four_bit_tensor, refuse_four_bits
from oarlock.onnx.reading import DTYPES, FOUR_BIT_TYPES, is_weight, onnx, stored_array_of
from oarlock.onnx.table import Subgraph

# The ops whose inputs may be sequences or optionals.
_TAKE_CONTAINERS = frozenset(
    [
        *("Identity", "Loop", "ConcatFromSequence", "Optional", "OptionalGetElement", "OptionalHasElement"),
        *("SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength", "SequenceMap"),
    ]
)


class AlreadyListedError(NotImplementedError):
    """Something cannot be built, for a reason that is already in `Model.missing`."""


class Names:
    """The variables of one graph by name. None is an input that a function call leaves out."""

    def __init__(
        self, outer: "Names | None" = None, on_read: Callable[[Variable], Variable] | None = None
    ) -> None:
        """`on_read` is applied to each variable that is taken from `outer`."""
        self._on_read = on_read
        self.own: dict[str, Operand | None] = {}
        self._outer, self._refused = outer, set[str]()

    def define(self, names: Iterable[str], variables: Iterable[Operand | None]) -> None:
        for name, variable in zip(names, variables, strict=False):
            if name in self.own:
                raise ValueError(f"{name!r} is defined twice")
            if name:
                self.own[name] = variable

    def refuse(self, names: Iterable[str]) -> None:
        self._refused.update(names)

    def optional(self, name: str) -> Operand | None:
        if not name or name in self.own:
            return self.own.get(name)
        if name in self._refused:
            raise AlreadyListedError
        if self._outer is None:
            raise ValueError(f"nothing makes {name!r}")
        found = self._outer.optional(name)
        return self._on_read(found) if self._on_read and isinstance(found, Variable) else found

    def __getitem__(self, name: str) -> Operand:
        if (variable := self.optional(name)) is None:
            raise ValueError(f"nothing makes {name!r}")
        return variable


class GraphBuilder:
    """Appends ops for nodes. It continues past unsupported ones, so that one error can list them all."""

    def __init__(self, model: Model, main: onnx.GraphProto) -> None:
        self._model, self._nodes = model, 0
        # The inputs whose values or ranks some node needs in order to be built.
        self.needed_inputs: set[str] = set()
        # Some exporters write every weight as a Constant node. In other models those really are constants.
        self._constants_are_weights = not any(
            DTYPES.get(each.data_type) in FLOATS for each in main.initializer
        )

    @contextmanager
    def attempting(
        self, what: str, names: Names, outputs: Iterable[str], wording: str = "{}"
    ) -> Iterator[None]:
        """Records a NotImplementedError of the `with` block in `Model.missing`, formatted by `wording`.

        `outputs` are then marked as refused, so that the nodes that read them are skipped without a new
        error.
        """
        try:
            with blaming(what):
                yield
        except NotImplementedError as error:
            names.refuse(outputs)
            if not isinstance(error, AlreadyListedError):
                self._model.missing[wording.replace("{}", str(error).partition("\n")[0], 1)] += 1
            if isinstance(error, NeedsValueError):
                self.needed_inputs |= error.feeds

    def add_initializers(
        self, graph: onnx.GraphProto, names: Names, context: Context, detached: Mapping[int, Array]
    ) -> None:
        """Defines those that `names` lacks. Only those of the main graph can become weights."""
        if graph.sparse_initializer:
            self._model.missing["sparse initializers"] += 1
            names.refuse(each.values.name for each in graph.sparse_initializer)
        for name, count in Counter(each.name for each in graph.initializer).items():
            if count > 1:
                raise ModelError(f"it has {count} initializers named {name!r}")
        for position, tensor in enumerate(graph.initializer):
            if (name := tensor.name) not in names.own:
                with self.attempting(f"initializer {name!r}", names, [name]):
                    array = stored_array_of(tensor, context.path, detached.get(position))
                    is_state = is_weight(tensor) and not context.depth
                    variable = self._model.parameter(name, array) if is_state else constant(array)
                    self._name([name], [variable], context)
                    if tensor.data_type in FOUR_BIT_TYPES:
                        variable = four_bit_tensor(variable, tensor.dims, FOUR_BIT_TYPES[tensor.data_type])
                    names.define([name], [variable])

    def add_nodes(self, nodes: Sequence[onnx.NodeProto], names: Names, context: Context) -> None:
        # `Survey` counted neither the standard's function bodies nor loop bodies that are traced again.
        self._nodes += len(nodes) + 1
        if self._nodes > MOST_NODES:
            raise ModelError(
                f"with its functions and loops written out it has more than {MOST_NODES:,} nodes"
            )
        within = f" in the definition of {context.defining}" if context.defining else ""
        for number, node in in_running_order(nodes):
            with (
                self._at_node(number, node, context),
                self._model.assumptions.at_node(number),
                self.attempting(describe(node), names, node.output, f"{op_name(node)}{within} with {{}}"),
            ):
                results = self._results(node, names, context)
                _check_results(node, results)
                names.define(node.output, results)
                self._name(node.output, results, context)

    def _at_node(self, number: int, node: onnx.NodeProto, context: Context) -> AbstractContextManager[None]:
        """Marks the node's ops. Those in the standard's definition of an op keep the marks of that op."""
        if context.defining:
            return nullcontext()
        is_call = (node.domain, node.op_type, node.overload) in context.functions
        if context.depth:
            return builder.building(nesting=nesting_of(node, builder.current_nesting(), is_call))
        return self._model.at_node(number, nesting_of(node, None, is_call))

    def add_subgraph(
        self, graph: onnx.GraphProto, inputs: Sequence[Operand], names: Names, context: Context
    ) -> list[Operand]:
        if len(inputs) != len(graph.input):
            raise ValueError(f"its graph takes {len(graph.input)} inputs, but is given {len(inputs)}")
        names.define((each.name for each in graph.input), inputs)
        self.add_initializers(graph, names, context, {})
        self.add_nodes(graph.node, names, context)
        return [names[each.name] for each in graph.output]

    def _results(self, node: onnx.NodeProto, names: Names, context: Context) -> list[Operand | None]:
        if (meaning := context.meaning(node)) is None:
            raise NotImplementedError("no importer") if context.defining else AlreadyListedError
        inputs = [names.optional(name) for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if isinstance(meaning, onnx.FunctionProto):
            return self._call(meaning, node, inputs, context.inside(meaning, node))
        refuse_four_bits(op_name(node), [each if isinstance(each, Variable) else None for each in inputs])
        if isinstance(meaning, Importer) and op_name(node) in _TAKE_CONTAINERS:
            return self._import(meaning, node, inputs, names, context)
        tensors = [None if each is None else as_tensor(each) for each in inputs]
        if isinstance(meaning, Importer):
            return self._import(meaning, node, tensors, names, context)
        function = standard_definition(meaning, node, tensors, context)
        return self._call(function, node, tensors, context.inside(function, node, is_standard=True))

    def _import(
        self,
        importer: Importer,
        node: onnx.NodeProto,
        inputs: Sequence[Operand | None],
        names: Names,
        context: Context,
    ) -> list[Operand | None]:
        values: dict[str, Any] = {
            name: _Subgraph(self, each.g, names, context.inside())
            if each.type == Attribute.GRAPH
            else _plain_value(each, context)
            for name, each in context.attributes(node).items()
        }
        if unsupported := next(importer.unsupported(values), None):
            raise NotImplementedError(unsupported) if context.defining else AlreadyListedError
        if self._constants_are_weights and not context.depth and _is_float_tensor(node, values):
            return [self._model.parameter(node.output[0], values["value"])]
        return importer(*inputs, attributes=values, opset=context.version(node), outputs=len(node.output))

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Operand | None],
        context: Context,
    ) -> list[Operand | None]:
        if len(inputs) > len(function.input):
            raise ValueError(f"it has {len(inputs)} inputs, but its function takes {len(function.input)}")
        names = Names()
        names.define(function.input, itertools.chain(inputs, itertools.repeat(None)))
        self.add_nodes(function.node, names, context)
        pairs = zip(function.output, node.output, strict=False)
        return [names[inner] if outer else None for inner, outer in pairs]

    def _name(self, names: Iterable[str], variables: Iterable[Operand | None], context: Context) -> None:
        """Names variables as the file does, in the main graph only: others cannot be fed or fetched."""
        for name, variable in zip(names, variables, strict=False):
            if name and isinstance(variable, Variable) and not context.depth:
                self._model.name(variable, name)


def _plain_value(attribute: onnx.AttributeProto, context: Context) -> Any:
    try:
        return attribute_value(attribute, context.path)
    except NotImplementedError:
        # `Survey` has reported every unsupported kind of attribute, but did not read tensors.
        if context.defining or attribute.type == Attribute.TENSOR:
            raise
        raise AlreadyListedError from None


def _is_float_tensor(node: onnx.NodeProto, values: Mapping[str, Any]) -> bool:
    is_tensor = op_name(node) == "Constant" and list(values) == ["value"]
    return is_tensor and values["value"].dtype in FLOATS and values["value"].size > 1


def _check_results(node: onnx.NodeProto, results: Sequence[Operand | None]) -> None:
    if any(name and each is None for name, each in itertools.zip_longest(node.output, results)):
        raise NotImplementedError(f"{len(node.output)} outputs")
    if any(isinstance(each, Variable) and each.ndim > MOST_RANK for each in results):
        raise ValueError(f"its result has more than {MOST_RANK} axes")


class _Subgraph(Subgraph):
    def __init__(self, owner: GraphBuilder, graph: onnx.GraphProto, names: Names, context: Context) -> None:
        self._owner, self._graph, self._names, self._context = owner, graph, names, context
        self.input_count, self.output_count = len(graph.input), len(graph.output)
        self._outer_block = current_model().program.current_block()

    def operands(
        self, inputs: Sequence[Operand], on_read: Callable[[Variable], Variable] | None = None
    ) -> list[Operand]:
        model = current_model()
        assumptions, first = model.assumptions, len(model.assumptions.made)
        try:
            results = self._owner.add_subgraph(
                self._graph, inputs, Names(self._names, on_read), self._context
            )
        except ModelError as error:
            if not (keys := assumptions.keys(first)):
                raise
            # The error may be deferred to a run, which must then know that other guesses are worth trying.
            raise ModelError(f"{error}, under {naming(keys)}") from error.__cause__
        if model.program.current_block() is self._outer_block:
            return results
        return [assumptions.checked(each, first) if isinstance(each, Variable) else each for each in results]
