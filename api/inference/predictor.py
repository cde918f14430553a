"""A loaded model with a scope and an executor of its own."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.executor.report.explained import plan
from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.scope import Scope, StateTensor, scope_guard
from oarlock.graph.errors import suggest
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.places import Place
from oarlock.graph.program import Program, Variable
from oarlock.graph.support.locks import cached_property
from oarlock.inference.config import Config
from oarlock.inference.handles import Tensor
from oarlock.kernels.tensor import Tensor as LoDTensor
from oarlock.reader import at_least
from oarlock.static.saving import read_model

__all__ = ["Predictor", "PredictorPool", "create_predictor"]


class Predictor:
    """Made by `create_predictor`. One thread uses it at a time; give each other thread a `clone`."""

    def __init__(
        self,
        program: Program,
        feeds: Sequence[str],
        fetches: list[Variable],
        scope: Scope,
        executor: Executor,
    ) -> None:
        self._program, self._fetches, self._scope, self._executor = program, fetches, scope, executor
        self._inputs = {name: Tensor(program.global_block().var(name), is_input=True) for name in feeds}
        self._outputs = {each.name: Tensor(each, is_input=False) for each in fetches}
        self._is_dense = not any(each.lod_level for each in fetches)

    def get_input_names(self) -> list[str]:
        return list(self._inputs)

    def get_output_names(self) -> list[str]:
        return [each.name for each in self._fetches]

    def get_input_handle(self, name: str) -> Tensor:
        return _handle(self._inputs, name, "input")

    def get_output_handle(self, name: str) -> Tensor:
        return _handle(self._outputs, name, "output")

    def run(self, inputs: Sequence[Any] | None = None) -> list[LoDTensor] | None:
        """Runs on what the input handles hold. Given a list of inputs instead, it returns the outputs."""
        # A server that goes on after an error must not answer with the results of another request.
        for handle in self._outputs.values():
            handle._array = None
        if inputs is None:
            feed = {name: handle._as_feed() for name, handle in self._inputs.items()}
        elif isinstance(inputs, list | tuple) and len(inputs) == len(self._inputs):
            feed = dict(zip(self._inputs, inputs, strict=True))
        else:
            raise ValueError(f"run takes a list with an array for each of the inputs {list(self._inputs)}")
        results = self._executor.run(
            self._program, feed, self._fetches, scope=self._scope, return_numpy=self._is_dense
        )
        for variable, result in zip(self._fetches, results, strict=True):
            self._outputs[variable.name]._hold(np.asarray(result), getattr(result, "offsets", ()))
        if inputs is None:
            return None
        return [LoDTensor(each) for each in results] if self._is_dense else results

    def clone(self) -> "Predictor":
        """It shares the weights and the compiled code, and has a copy of any state that a run writes."""
        written = {name for op in self._program.global_block().ops for name in op.output_arg_names}

        def tensors() -> dict[str, StateTensor]:
            # Weights go to the device first, or each clone would make a copy of its own there.
            for name, place in self._weight_places.items():
                self._scope.tensor_for(name).move_to(place)
            own = {
                name: self._scope.tensor_for(name)
                for name in self._scope.local_var_names()
                if name != RANDOM_STATE
            }
            return {name: copy.copy(each) if name in written else each for name, each in own.items()}

        # The new scope is filled afterwards, since a thread that held two scopes' locks could hold up a fork.
        scope = Scope()
        for name, tensor in self._scope.lock.call(True, tensors).items():
            if name in written:
                scope.tensor_for(name).set(tensor)
            else:
                scope.tensor_for(name).share(tensor)
        return Predictor(self._program, list(self._inputs), self._fetches, scope, self._executor)

    @cached_property
    def _weight_places(self) -> dict[str, Place]:
        if self._executor.place.is_host:
            return {}
        state = plan(self._program, self._executor.place, self._fetches).flow.state
        return {name: value.place for name, value in state.items() if name != RANDOM_STATE}

    def clear_intermediate_tensor(self) -> None:
        """A hint: a run keeps no intermediate tensor."""

    def try_shrink_memory(self) -> None:
        """A hint: all runs on a place share its arenas, and the CPU frees a large one that lies unused."""


def _handle(handles: Mapping[str, Tensor], name: str, kind: str) -> Tensor:
    if name not in handles:
        raise ValueError(
            f"the model has no {kind} {name!r}{suggest(str(name), handles)}; it has {list(handles)}"
        )
    return handles[name]


def create_predictor(config: Config) -> Predictor:
    if not isinstance(config, Config):
        raise TypeError(f"create_predictor takes an inference.Config, not {type(config).__name__}")
    (model, parameters), scope = config._files(), Scope()
    executor = Executor(config._place(), precision=config._precision(), num_threads=config._threads)
    with scope_guard(scope):
        program, feeds, fetches = read_model(model, parameters)
    return Predictor(program, feeds, fetches, scope, executor)


class PredictorPool:
    """A predictor and its clones, one for each thread."""

    def __init__(self, config: Config, size: int = 1) -> None:
        count, first = at_least(1, size, "size"), create_predictor(config)
        self._predictors = [first, *(first.clone() for _ in range(count - 1))]

    def retrieve(self, index: int) -> Predictor:
        if not 0 <= index < len(self._predictors):
            raise IndexError(f"there is no predictor {index} in a pool of {len(self._predictors)}")
        return self._predictors[index]

    # Paddle 2's spelling.
    retrive = retrieve
