"""Importing a model again: for values fed in place of its defaults, and for feeds that need other ranks."""

import weakref
from collections import deque
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeAlias

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.planner.names import check_feed_shape
from oarlock.executor.runtime.feeds import host_feed
from oarlock.graph import builder
from oarlock.graph.loaded import Defaults
from oarlock.graph.program import Program
from oarlock.graph.support.caches import remember
from oarlock.importing.assumptions import Assumptions, named_in
from oarlock.importing.loading import ReadModel
from oarlock.importing.model import Model
from oarlock.importing.problems import ModelError
from oarlock.onnx.graphs import Shapes, declared_shape, import_model
from oarlock.onnx.kept_file import KeptFile
from oarlock.onnx.reading import ModelFile, dtype_of, onnx

# The keys of the guesses at ranks that an import makes the less likely way.
Reversed: TypeAlias = frozenset[str]
_MOST_PROGRAMS = 16
_MOST_IMPORTS = 16
_MOST_RUNS = 256
_MOST_FEED_SHAPES = 256


def import_with_guesses(
    file: ModelFile,
    shapes: Shapes,
    constants: Mapping[str, Array],
    weight_names: Container[str] | None = None,
    wanted: Reversed = frozenset(),
    settled: Container[str] = (),
) -> tuple[ReadModel, Model]:
    """Imports the model. If later nodes refuse the guessed ranks, it reverses guesses not in `settled`."""
    pending, seen, errors = deque([wanted]), {wanted}, list[ModelError]()
    while pending and len(errors) < _MOST_IMPORTS:
        model = Model(file.title, weight_names)
        model.assumptions = Assumptions(tried := pending.popleft())
        try:
            return import_model(file, model, shapes, constants), model
        except ModelError as error:
            errors.append(error)
        for key in reversed(model.assumptions.keys()):
            if key not in settled and (other := tried ^ {key}) not in seen:
                seen.add(other)
                pending.append(other)
    raise errors[0]


class Reimporter:
    """Imports the model with some inputs fixed or some guesses reversed, and caches the last few programs.

    All of these programs share the weights of the program that was loaded.
    """

    def __init__(
        self,
        file: KeptFile,
        shapes: Shapes,
        constants: Mapping[str, Array],
        weights: Mapping[str, str],
        loaded: Reversed,
    ) -> None:
        """`weights` maps the name that an import gives each weight to the name of the loaded variable."""
        self._file, self._shapes, self._constants, self._weights = file, shapes, constants, weights
        self._programs: dict[tuple[Any, ...], tuple[Program, Reversed]] = {}
        self._loaded = self._latest = loaded
        self._by_feed_shapes: dict[Any, Reversed] = {}
        weakref.finalize(self, _drop_plans, self._programs).atexit = False

    def __call__(self, values: Mapping[str, Any]) -> Program:
        return self._imported(values, self._loaded, frozenset())[0]

    def _imported(
        self, values: Mapping[str, Any], wanted: Reversed, settled: Reversed
    ) -> tuple[Program, Reversed]:
        declared = {each.name: each for each in self._file.graph.input} if values else {}
        arrays = {name: _checked(declared[name], values[name]) for name in sorted(values)}
        key = tuple((name, array.shape, array.tobytes()) for name, array in arrays.items())
        if (found := self._programs.get((key, wanted))) is None:
            constants = {**self._constants, **arrays}
            read, model = import_with_guesses(
                self._file.restored(), self._shapes, constants, self._weights, wanted, settled
            )
            read.rename_weights({name: self._weights[name] for name in read.weights})
            containers = read.program.defaults and read.program.defaults.containers
            read.program.defaults = Defaults({}, containers=containers) if containers else None
            found = read.program, model.assumptions.reversed_keys
            remember(self._programs, (key, found[1]), found, _MOST_PROGRAMS)
        return found

    def specialize(
        self, values: Mapping[str, Any], feed_shapes: Any, run: Callable[[Program | None], Any]
    ) -> Any:
        """See `Defaults.specialize`. It starts with the guesses that last suited these shapes."""
        first = self._by_feed_shapes.get(feed_shapes, self._latest)
        pending, seen, errors = deque([(first, frozenset[str]())]), {first}, list[Exception]()
        while pending and len(errors) < _MOST_RUNS:
            (tried, settled), program = pending.popleft(), None
            try:
                if values or tried != self._loaded:
                    program, tried = self._imported(values, tried, settled)
                results = run(program)
            except (ValueError, IndexError) as error:
                if not (keys := named_in(error)) and not (pending and isinstance(error, ModelError)):
                    raise
                errors.append(error)
                others = [(tried ^ {key}, settled | {key}) for key in reversed(keys)]
                pending.extend(each for each in others if each[0] not in seen)
                seen.update(each[0] for each in others)
            else:
                if errors or feed_shapes not in self._by_feed_shapes:
                    self._by_feed_shapes.pop(feed_shapes, None)
                    remember(self._by_feed_shapes, feed_shapes, tried, _MOST_FEED_SHAPES)
                self._latest = tried
                # Their tracebacks hold this frame, and that cycle would keep the caller's feed and scope.
                errors.clear()
                return results
        raise ValueError(
            f"no choice of ranks suits this feed, or a node changes its rank within the run: {errors[0]}"
        ) from errors[0]


def _drop_plans(programs: Mapping[Any, tuple[Program, Reversed]]) -> None:
    """A program is a cycle of objects, so its prepacked weights would otherwise wait for the collector."""
    for program, _ in programs.values():
        program.changed()


def _checked(declared: onnx.ValueInfoProto, value: Any) -> Array:
    """The value, if it passes the checks of a feed."""
    shape, dtype = declared_shape(declared), dtype_of(declared.type.tensor_type.elem_type)
    with builder.program_guard(Program()):
        variable = builder.declare_data(declared.name, np.shape(value) if shape is None else shape, dtype)
    check_feed_shape(variable, np.shape(value))
    return host_feed(variable, value)
