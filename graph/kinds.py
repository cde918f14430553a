"""LoD tensors and SelectedRows as the dense tensors they are made of, and ops applied to those parts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph import builder
from oarlock.graph.definition import OpDefinition, read_contents
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Block, Variable


class Level(NamedTuple):
    """One level of a LoD, in each form that ops read. All are int64, and a plan keeps only those it reads.

    A level divides items into sequences. Its items are the next level's sequences, or else the rows.
    """

    # For each sequence: how many items it has, and the number of its first.
    lengths: Variable
    starts: Variable
    # For each item: the number of its sequence.
    owners: Variable
    # The greatest length, as a 0-d tensor.
    longest: Variable


class Sequences(NamedTuple):
    """A LoD tensor. The outermost level comes first."""

    values: Variable
    levels: tuple[Level, ...]


class SparseRows(NamedTuple):
    """SelectedRows. `rows` are in range, and those that repeat add up.

    The other rows are zero. In the result of a predicate such as `isnan` they have the value `absent`, and
    a stored row has the opposite value if any of its repeats does.
    """

    values: Variable
    rows: Variable
    height: int
    absent: bool = False


Parts: TypeAlias = Variable | Sequences | SparseRows


def values_of(parts: Parts) -> Variable:
    return parts if isinstance(parts, Variable) else parts.values


def flattened(parts: Parts) -> list[Variable]:
    if isinstance(parts, Sequences):
        return [parts.values, *(part for level in parts.levels for part in level)]
    return [parts.values, parts.rows] if isinstance(parts, SparseRows) else [parts]


def rebuilt(like: Parts, flat: Sequence[Variable]) -> Parts:
    """The reverse of `flattened`."""
    if isinstance(like, Sequences):
        count = len(Level._fields)
        levels = (Level(*flat[start : start + count]) for start in range(1, len(flat), count))
        return Sequences(flat[0], tuple(levels))
    return like._replace(values=flat[0], rows=flat[1]) if isinstance(like, SparseRows) else flat[0]


def with_lod_of(values: Variable, like: Sequences) -> Sequences:
    """`values` with the LoD of `like`. Unless their row counts are provably equal, an op checks them."""
    if values.meta.shape[0] != like.values.meta.shape[0]:
        values = builder.apply("lod_like", values, like.values)
    return Sequences(values, like.levels)


class WholeOp:
    """One use of an op on tensors of any kind, as `OpDefinition.take_apart` and sparse rules get it."""

    def __init__(
        self,
        definition: OpDefinition,
        inputs: Mapping[str, Sequence[TensorMeta]],
        attributes: Mapping[str, Any],
        outputs: Sequence[TensorMeta],
    ) -> None:
        """The metas are those of the LoD tensors and SelectedRows themselves, not of their parts."""
        self._definition, self._given = definition, attributes
        # The attributes as `append_op` takes them, with variables where tensors were given.
        self._attributes: dict[str, Any] = {}
        self.inputs, self.outputs = inputs, outputs

    def dense(self, *arguments: Any) -> list[Variable]:
        """Appends the op itself, on the values of `arguments`."""
        values = [
            [*map(values_of, each)] if isinstance(each, list) else None if each is None else values_of(each)
            for each in arguments
        ]
        return list(builder.append_op(self._definition.name, values, self._attributes).outputs)

    def decompose(self, inputs: Mapping[str, Sequence[Parts]]) -> list[Parts]:
        """Appends dense ops that do the op's work on the parts of its inputs."""
        definition = self._definition
        values = {slot: [values_of(each) for each in given] for slot, given in inputs.items()}
        self._attributes = builder.given_attributes(definition, values, self._given)
        pairs = [pair for slot in inputs for pair in zip(self.inputs[slot], inputs[slot], strict=True)]
        take_apart = definition.take_apart
        if definition.sparse_rule is not None and any(meta.is_sparse for meta, _ in pairs):
            take_apart = definition.sparse_rule.take_apart
        filled = definition.fill_attributes(self.inputs, self._given, read_contents)
        made = take_apart(self, *definition.arguments(inputs), **filled)
        # Parts are tuples too, so only a list stands for several outputs.
        results = list(made) if isinstance(made, list) else [made]
        for index, out in enumerate(self.outputs):
            if out.lod_level and isinstance(results[index], Variable):
                source = next(
                    parts
                    for meta, parts in pairs
                    if isinstance(parts, Sequences) and meta.shape[0] == out.shape[0]
                )
                results[index] = with_lod_of(results[index], source)
        return results


def replay_decomposed(block: Block, metas: Sequence[TensorMeta], passed: Sequence[Parts]) -> list[Parts]:
    """Appends dense ops that do an owned block's work to the current block, and returns its results."""
    names = [argument.name for argument in block.arguments]
    known = dict(zip(names, block.taken(metas), strict=True))
    current = dict(zip(names, block.taken(passed), strict=True))
    for operator in block.ops:
        read = {slot: operator.input(slot) for slot in operator.inputs}
        inputs = {slot: [known[name] for name in read[slot]] for slot in read}
        outputs, _ = operator.definition.infer(inputs, operator.attributes)
        whole = WholeOp(operator.definition, inputs, operator.attributes, outputs)
        with builder.copying(operator):
            results = whole.decompose({slot: [current[name] for name in read[slot]] for slot in read})
        known.update(zip(operator.output_arg_names, whole.outputs, strict=True))
        current.update(zip(operator.output_arg_names, results, strict=True))
    return [current[result.name] for result in block.results]
