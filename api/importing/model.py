"""The state of one import: the program being built, its weights, and what is unsupported."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import MappingProxyType

import numpy as np

from oarlock.arguments import Array
from oarlock.graph import builder, unique_name
from oarlock.graph.dtypes import FLOATS, DType
from oarlock.graph.errors import SourceLine
from oarlock.graph.layer_paths import TOP_LEVEL, Nesting
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.random import RANDOM_STATE, next_key
from oarlock.graph.program import Parameter, Program, Variable
from oarlock.graph.support.collector import collector_paused
from oarlock.importing.assumptions import Assumptions
from oarlock.importing.loading import ReadModel
from oarlock.importing.problems import MOST_RANK, ModelError, UnsupportedModelError

_current: ContextVar["Model"] = ContextVar("model being imported")


def current_model() -> "Model":
    return _current.get()


def constant(array: Array) -> Variable:
    """A constant with these elements. A single number becomes a scalar that kernels inline."""
    return builder.full(array.shape, array.item(), array.dtype) if array.size == 1 else builder.literal(array)


class Model:
    """A model that is being imported.

    It touches no scope, so a failed import leaves every scope as it was.
    """

    def __init__(self, title: str, weight_names: Container[str] | None = None) -> None:
        """With `weight_names`, the file's other weights become constants."""
        self.title, self.program, self._weight_names = title, Program(), weight_names
        self.weights: dict[Variable, Array] = {}
        # The cached results of `values.known`. None means that the value is not known.
        self.evaluated: dict[Variable, Array | None] = {}
        # The variables whose values went into the program, with all that they are computed from.
        self.built_in: set[Variable] = set()
        # Constants that stand for inputs with a default, and whose values the import may not count on.
        self.replaceable: set[Variable] = set()
        self.missing: Counter[str] = Counter()
        self.assumptions = Assumptions()
        # The variable for each name in the file.
        self._named: dict[str, Variable] = {}

    def reserve(self, names: Iterable[str]) -> None:
        """Keeps generated names from being any of the file's. Call it before building anything."""
        self.program.file_names.update((name, name) for name in names if name)

    @contextmanager
    def building(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with (
                builder.program_guard(self.program, Program()),
                builder.building(device=None, nesting=TOP_LEVEL),
                unique_name.guard(),
                collector_paused(),
            ):
                yield
        except ModelError as error:
            raise ModelError(f"cannot load {self.title}: {error}") from error.__cause__
        finally:
            _current.reset(token)

    def at_node(self, number: int, nesting: Nesting = TOP_LEVEL) -> AbstractContextManager[None]:
        """Gives the ops made inside the `with` block the file and the node's number as their source line."""
        return builder.building(source=SourceLine(f"<{self.title}>", number), nesting=nesting)

    def refuse_if_incomplete(self) -> None:
        if self.missing:
            raise UnsupportedModelError(self.title, self.missing)

    def feed(self, name: str, shape: Sequence[int | str | None], dtype: DType) -> Variable:
        if len(shape) > MOST_RANK or not name or not self._is_free(name):
            raise ModelError(f"input {name!r} needs a name of its own, and at most {MOST_RANK} axes")
        return self._named.setdefault(name, builder.declare_data(name, shape, dtype))

    def parameter(self, name: str, array: Array, trainable: bool = True) -> Variable:
        """Adds a weight, which keeps `array` without copying it."""
        return self._named.setdefault(name, self._weight(name, array, trainable, self._is_free(name)))

    def _weight(self, name: str, array: Array, trainable: bool, is_free: bool) -> Variable:
        block, meta = self.program.global_block(), TensorMeta(array.shape, array.dtype)
        parameter = Parameter(block, name if is_free else block.free_name(name), meta)
        parameter.trainable = trainable and array.dtype in FLOATS
        block.add_variable(parameter)
        self.weights[parameter] = array
        return parameter

    def _is_free(self, name: str) -> bool:
        return name != RANDOM_STATE and not self.program.global_block().has_var(name)

    def random_key(self, seed: float | None) -> Variable:
        """The key of a new draw. With a seed, each load gives the same sequence of draws."""
        if seed is None:
            return next_key()
        bits = np.array(seed, "int64" if isinstance(seed, int) else "float64").view("int64")
        name = "@seeded_random_state"
        state = self._weight(name, bits, False, self._is_free(name) and name not in self.program.file_names)
        return builder.append_op("next_key", [state], {}, outputs=[None, state]).outputs[0]

    def name(self, variable: Variable, name: str) -> None:
        """Makes `name` refer to the variable, and renames that unless the file has already named it."""
        if (fed := self.program.global_block().vars.get(name)) is not None and fed.is_data:
            return  # A .pdmodel may overwrite an input, whose name must still serve to feed it.
        has_own = self._named.get(variable.name) is variable or variable.persistable
        self._named[name] = variable
        if not has_own and self._is_free(name):
            variable.block.rename(variable, name)

    def output(self, variable: Variable, name: str) -> Variable:
        """The variable under `name`, cloned if it is also an input, a weight or another output."""
        if not (variable.is_data or variable.persistable) or variable.name != name:
            checked = self.assumptions.checked(variable)
            if checked is not variable and variable.name == name:
                variable.block.rename(variable, self.program.fresh_name("unchecked"))
            if checked is not variable:
                self.name(variable := checked, name)
        if variable.name != name and self._is_free(name):
            with builder.building(nesting=variable.op.nesting if variable.op else TOP_LEVEL):
                self.name(variable := variable.clone(), name)
        return variable

    def finish(
        self, feeds: Sequence[Variable], fetches: Sequence[Variable], companions: Sequence[Variable] = ()
    ) -> ReadModel:
        """Removes the ops and weights that no fetch needs, and returns the finished model.

        `companions` are fed or fetched along with the others, and stay too.
        """
        self.refuse_if_incomplete()
        block, needed, kept = self.program.global_block(), {*feeds, *fetches, *companions}, []
        for operator in reversed(block.ops):
            if not needed.isdisjoint(operator.outputs):
                kept.append(operator)
                needed.update(operator.input_variables, operator.outputs)
        block.vars = {name: variable for name, variable in block.vars.items() if variable in needed}
        block.set_ops(kept[::-1])
        # A weight whose value shaped the program becomes a constant everywhere, so that its uses cannot
        # diverge.
        for weight in filter(needed.__contains__, self.weights):
            if weight in self.built_in or not (
                self._weight_names is None or weight.name in self._weight_names
            ):
                self._make_constant(weight)
        named, program = self._named.items(), self.program
        program.file_names = {name: each.name for name, each in named if each.name in block.vars}
        # Feeding a variable's second name would also change what the readers of its first one see.
        program.built_in_names = frozenset(
            name
            for name, each in named
            if each in self.built_in or (each.name != name and name != RANDOM_STATE)
        )
        weights = {
            each.name: array for each, array in self.weights.items() if block.vars.get(each.name) is each
        }
        return ReadModel(
            program, [each.name for each in feeds], [block.vars[each.name] for each in fetches], weights
        )

    def _make_constant(self, weight: Variable) -> None:
        """Replaces a weight by a constant of the same name, in every op."""
        block = weight.block
        ops, value = block.ops, builder.literal(self.weights[weight])
        for op in ops:
            inputs = op.inputs.items()
            op.inputs = MappingProxyType(
                {slot: tuple(value if each is weight else each for each in given) for slot, given in inputs}
            )
        block.set_ops([*block.ops[len(ops) :], *ops])
        del block.vars[weight.name]
        block.rename(value, weight.name)
