"""Building a program from a Paddle model, node by node."""

import functools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias, get_args

from oarlock.executor.runtime.scope import Scope
from oarlock.graph import builder
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import as_dtype
from oarlock.graph.layer_paths import Nesting, format_path
from oarlock.graph.program import Variable
from oarlock.importing.layers import nested_in, path_of_scope, path_of_weights
from oarlock.importing.loading import ReadModel
from oarlock.importing.model import Model
from oarlock.importing.paddle import ops  # noqa: F401
from oarlock.importing.paddle.nodes import Block, Contents, Key, Node, Reference
from oarlock.importing.paddle.parameters import read_parameters
from oarlock.importing.paddle.pdmodel import read_pdmodel
from oarlock.importing.paddle.pir import read_json
from oarlock.importing.paddle.table import DTypeName, imports, significant
from oarlock.importing.problems import MOST_NODES, MOST_RANK, ModelError, blaming
from oarlock.tensor.array import TensorArray

# A program's file holds no weights, and the largest real ones have a few megabytes.
_MOST_BYTES = 256 << 20
# Paddle 3.3 declares some results of these to be float32, though they hold bools or indices when it runs.
_MISDECLARED = ("equal_all", "unique", "unique_consecutive")

# Each entry is a variable, a list of variables, a tensor array, or the error to raise on reading a value
# that could not be built.
Values: TypeAlias = ChainMap[Key, Any]


class _NotBuiltError(NotImplementedError):
    """A node was refused, or reads the result of one that was. The reason is already listed."""


def read_program(path: Path) -> Contents:
    if path.stat().st_size > _MOST_BYTES:
        raise ModelError(f"a program has at most {_MOST_BYTES >> 20} MiB")
    data = path.read_bytes()
    with blaming("reading the file"):
        return (read_json if path.suffix == ".json" else read_pdmodel)(data)


def import_model(path: Path, parameters: Path, scope: Scope) -> list[Any]:
    """[program, feed names, fetch variables], with the weights in the scope."""
    with (model := Model(path.name)).building():
        contents = read_program(path)
        if not contents.fetches:
            raise ModelError("it has no outputs, so it was not saved as an inference model")
        dtypes = (each.type.dtype for each in (*contents.feeds, *contents.weights))
        contents.missing.update(f"element type {each}" for each in dtypes if each not in get_args(DTypeName))
        model.missing.update(contents.missing)
        model.missing.update(_survey(contents.nodes))
        if contents.missing:
            # Report unsupported ops first, since the parameters of such a model may not be readable.
            model.refuse_if_incomplete()
        return _Builder(model, contents).build(parameters).into(scope)


def _unsupported(node: Node) -> list[str]:
    if (importer := imports.find(node.op)) is None:
        return [f"op {node.label}"]
    found = (*node.unsupported, *importer.unsupported(significant(importer, node.attributes)))
    return [f"{node.label} with {each}" for each in found]


def _survey(nodes: Sequence[Node]) -> Iterator[str]:
    for node in nodes:
        yield from _unsupported(node)
        for block in node.blocks:
            yield from _survey(block.nodes)


class _Builder:
    def __init__(self, model: Model, contents: Contents) -> None:
        self._model, self._contents = model, contents
        self._weight_names = {each.key: each.name for each in contents.weights}
        # The values whose dtypes the file may have wrong: those that follow from an op of `_MISDECLARED`.
        self._doubtful: set[Key] = set()
        # A loop's body may be built several times, and so may each loop inside it.
        self._nodes_left = min(MOST_NODES, 64 * _count(contents.nodes)) + MOST_NODES // 100

    def build(self, parameters: Path) -> ReadModel:
        model, contents, values = self._model, self._contents, Values()
        arrays = read_parameters(parameters, contents.weights)
        model.reserve(each.name for each in (*contents.feeds, *contents.weights))
        model.reserve(name for _, name in contents.fetches)
        if contents.is_pdmodel:
            model.reserve(str(key) for node in contents.nodes for each in node.outputs for key in each.keys)
        with blaming("its inputs and parameters"):
            for key, name, (dtype, shape), _ in contents.feeds:
                values[key] = model.feed(
                    name, [None if size < 0 else size for size in shape], as_dtype(dtype)
                )
            feeds = list(values.values())
            for key, name, _, trainable in contents.weights:
                if key in values:
                    raise ValueError(f"{name!r} is both")
                values[key] = model.parameter(name, arrays[name], trainable)
        for number, node in enumerate(contents.nodes):
            try:
                with (
                    model.at_node(number, self._nesting_of(node)),
                    blaming(f"op {number} ({node.label})"),
                ):
                    self._add(node, values)
            except NotImplementedError as error:
                # Going on lets one message list all that is unsupported.
                if not isinstance(error, _NotBuiltError):
                    model.missing[f"{node.label} with {str(error).splitlines()[0]}"] += 1
                values.update({key: _NotBuiltError() for output in node.outputs for key in output.keys})
        unbuilt = (values.get(key) for key, _ in contents.fetches)
        model.missing.update(str(each) for each in unbuilt if type(each) is NotImplementedError)
        model.refuse_if_incomplete()
        with blaming("its outputs"):
            results = [(_read(values, key), name) for key, name in contents.fetches]
            if any(isinstance(result, TensorArray) for result, _ in results):
                raise ValueError("one is a tensor array; stack or concatenate it before the model is saved")
            fetches = [model.output(result, name) if name else result for result, name in results]
            if contents.is_pdmodel:
                self._name_the_rest(values, {name for _, name in results})
            return model.finish(feeds, fetches)

    def _nesting_of(self, node: Node) -> Nesting:
        """Ops have no names, so the layer is the op's scope, else its weights' layer, else its output."""
        weights = (self._weight_names[key] for key in _keys_read(node) if key in self._weight_names)
        path = path_of_scope(node.name_scope) or path_of_weights(weights)
        written = (key for each in node.outputs for key in each.keys if self._contents.is_pdmodel)
        return Nesting(node.name_scope, node.name_scope or format_path(path) or str(next(written, "")), path)

    def _name_the_rest(self, values: Values, outputs: set[str]) -> None:
        """Names the intermediate values as the file does, so that they can be fetched."""
        for key, each in values.items():
            if key and isinstance(each, Variable) and key not in outputs:
                self._model.name(each, str(key))

    def _add(self, node: Node, values: Values) -> None:
        self._nodes_left -= 1
        if self._nodes_left < 0:
            raise ModelError("its loops are nested too deeply for their shapes to be worked out")
        if (importer := imports.find(node.op)) is None or _unsupported(node):
            raise _NotBuiltError
        if node.blocks and "blocks" not in importer.parameters:
            raise ValueError("it can have no blocks")
        inputs = [_operand(values, each) for each in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        results = importer(
            *inputs,
            attributes=significant(importer, node.attributes),
            types=node.types,
            writes_arrays=_writes_arrays(node),
            blocks=[functools.partial(self._add_block, block, values) for block in node.blocks],
        )
        if node.op in _MISDECLARED or not self._doubtful.isdisjoint(_keys_read(node)):
            self._doubtful.update(key for output in node.outputs for key in output.keys)
        if results and isinstance(results[0], Variable) and len(node.types) == 1:
            results[0] = self._as_declared(results[0], node)
        for index, output in enumerate(node.outputs):
            result = results[index] if index < len(results) else None
            if result is None:
                unbuilt = NotImplementedError(f"a use of output {index} of {node.label}")
                values.update(dict.fromkeys(output.keys, unbuilt))
                continue
            members = result if isinstance(result, list) else [result]
            if not isinstance(result, TensorArray) and not all(
                isinstance(each, Variable) and each.ndim <= MOST_RANK for each in members
            ):
                raise ValueError(f"its results must be tensors of at most {MOST_RANK} axes")
            if output.is_list and len(members) != len(output.keys):
                raise ValueError(f"it makes {len(members)} tensors, but names {len(output.keys)}")
            for key, each in zip(output.keys, members if output.is_list else [result], strict=False):
                if key in self._weight_names or (key in values and key not in values.maps[0]):
                    raise NotImplementedError("a write to a parameter, or to a value outside its block")
                values[key] = each

    def _as_declared(self, result: Variable, node: Node) -> Variable:
        dtype, shape = node.types[0]
        if not self._contents.is_pdmodel:
            if dtype != result.dtype.name and self._doubtful.isdisjoint(node.outputs[0].keys):
                raise ValueError(f"the file declares a result of {dtype}, but it is {result.meta}")
        elif shape == (1,) and not result.ndim:
            # Before 2.5, Paddle had no 0-d tensors.
            return apply("reshape", result, shape=(1,))
        return result

    def _add_block(self, block: Block, outer: Values, arguments: Sequence[Variable]) -> list[Variable]:
        if len(arguments) != len(block.arguments):
            raise ValueError(f"its block takes {len(block.arguments)} values, but is given {len(arguments)}")
        values = outer.new_child(dict(zip(block.arguments, arguments, strict=True)))
        owner = builder.current_nesting()
        for node in block.nodes:
            own = self._nesting_of(node)
            nesting = nested_in(owner, own.layer or owner.layer, own.path)
            with builder.building(nesting=nesting), blaming(f"op {node.label} inside a block"):
                self._add(node, values)
        return [_read(values, key) for key in block.results]


def _keys_read(node: Node) -> Iterator[Key]:
    return (key for each in node.inputs if isinstance(each, Reference) for key in each.keys)


def _writes_arrays(node: Node) -> bool:
    inner = (each for block in node.blocks for each in block.nodes)
    return any(each.op == "array_write_" or _writes_arrays(each) for each in inner)


def _count(nodes: Sequence[Node]) -> int:
    return len(nodes) + sum(_count(block.nodes) for node in nodes for block in node.blocks)


def _read(values: Values, key: Key) -> Any:
    if key not in values:
        raise ValueError(f"it reads {key!r}, which nothing before it makes")
    if isinstance(value := values[key], NotImplementedError):
        raise type(value)(*value.args)
    return value


def _operand(values: Values, given: Any) -> Any:
    if not isinstance(given, Reference):
        return given
    members = [_read(values, key) for key in given.keys]
    return members if given.is_list else members[0]
