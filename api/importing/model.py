"""A model on its way into a program."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.scope import Scope
from oarlock.graph import builder, unique_name
from oarlock.graph.collector import collector_paused
from oarlock.graph.dtypes import FLOATS, DType
from oarlock.graph.errors import SourceLine
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.random import next_key
from oarlock.graph.places import HOST
from oarlock.graph.program import Block, Program
from oarlock.graph.variable import Parameter, Variable
from oarlock.importing.problems import MOST_RANK, ModelError, UnsupportedModelError

_current: ContextVar["Model"] = ContextVar("model being imported")


def current_model() -> "Model":
    return _current.get()


def constant(array: Array) -> Variable:
    """One number is built into the kernels that read it."""
    return builder.full(array.shape, array.item(), array.dtype) if array.size == 1 else builder.literal(array)


def free_name(name: str, block: Block, scope: Scope) -> str:
    """For a loaded weight. A name that is taken gets a suffix, lest two models share weights."""
    names = (f"{name}@{count}" if count else name for count in itertools.count())
    return next(each for each in names if block.find(each) is None and not scope.find_var(each))


class Model:
    """Nothing reaches the scope before `finish`, so a refused model leaves it as it was."""

    def __init__(self, title: str, scope: Scope) -> None:
        self.title, self._scope = title, scope
        self.program = Program()
        self.weights: dict[Variable, Array] = {}
        # Results of `values.known`, with None for what is not.
        self.evaluated: dict[Variable, Array | None] = {}
        # The weights whose values went into the program.
        self.consulted: set[Variable] = set()
        self.missing: Counter[str] = Counter()

    @contextmanager
    def building(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with (
                builder.program_guard(self.program, Program()),
                builder.building(device=None, name_scope=""),
                unique_name.guard(),
                collector_paused(),
            ):
                yield
        except ModelError as error:
            raise ModelError(f"cannot load {self.title}: {error}") from error.__cause__
        finally:
            _current.reset(token)

    def at_node(self, number: int, name_scope: str) -> AbstractContextManager[None]:
        """Plans and errors give the ops made inside the `with` block the node's number for a line."""
        return builder.building(source=SourceLine(f"<{self.title}>", number), name_scope=name_scope)

    def refuse_if_incomplete(self) -> None:
        if self.missing:
            raise UnsupportedModelError(self.title, self.missing)

    def feed(self, name: str, shape: Sequence[int | None], dtype: DType) -> Variable:
        if len(shape) > MOST_RANK or not name or self.program.global_block().has_var(name):
            raise ModelError(f"input {name!r} needs a name of its own, and at most {MOST_RANK} axes")
        return builder.declare_data(name, shape, dtype)

    def parameter(self, name: str, array: Array, trainable: bool = True) -> Variable:
        """Takes over the array."""
        block, free = self.program.global_block(), free_name(name, builder.current_block(), self._scope)
        parameter = Parameter(block, free, TensorMeta(array.shape, array.dtype))
        parameter.trainable = trainable and array.dtype in FLOATS
        block.add_variable(parameter)
        self.weights[parameter] = array
        return parameter

    def random_key(self, seed: float | None) -> Variable:
        """The key of a new draw. With a seed, each load gives the same sequence of draws."""
        if seed is None:
            return next_key()
        bits = np.array(seed, "int64" if isinstance(seed, int) else "float64").view("int64")
        state = self.parameter("@seeded_random_state", bits)
        return builder.append_op("next_key", [state], {}, outputs=[None, state]).outputs[0]

    def name(self, variable: Variable, name: str) -> None:
        """Gives a result its name in the file, if that is free, so that it can be fetched by that."""
        if variable.block is builder.current_block() and variable.block.find(name) is None:
            variable.block.rename(variable, name)

    def finish(self, feeds: Sequence[Variable], fetches: Sequence[Variable]) -> list[Any]:
        """Drops what no fetch needs, sets the weights, and returns what `load_inference_model` does."""
        self.refuse_if_incomplete()
        block, needed, kept = self.program.global_block(), {*feeds, *fetches}, []
        for operator in reversed(block.ops):
            if not needed.isdisjoint(operator.outputs):
                kept.append(operator)
                needed.update(operator.input_variables, operator.outputs)
        block.vars = {name: variable for name, variable in block.vars.items() if variable in needed}
        block.set_ops(kept[::-1])
        for parameter, array in self.weights.items():
            if parameter in needed:
                self._scope.root.var(parameter.name).tensor.hold(array, HOST)
        return [self.program, [each.name for each in feeds], list(fetches)]
