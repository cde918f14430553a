"""A model with a scope of its own, whose import takes what it must know of the inputs from each feed."""

import enum
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.scope import Scope
from oarlock.graph.support.caches import remember
from oarlock.onnx import load_into
from oarlock.onnx.graphs import InputsNeededError, Shapes
from oarlock.onnx.reading import ModelFile

_MOST_PROGRAMS = 16


class Loaded:
    """A program with a scope of its own."""

    def __init__(self, file: ModelFile, shapes: Shapes, constants: Mapping[str, Array]) -> None:
        self._scope = Scope()
        self.program, _, fetches = load_into(self._scope, file, shapes, constants)
        self.fetches = dict(zip((each.name for each in file.proto.graph.output), fetches, strict=True))
        # A program is a cycle of objects, so its prepacked weights would otherwise wait for the collector.
        weakref.finalize(self, self.program.changed).atexit = False

    def run(
        self, executor: Executor, feed: dict[str, Any], outputs: Sequence[str], to_numpy: bool
    ) -> list[Any]:
        fetches = [*map(self.fetches.__getitem__, outputs)]
        return executor.run(self.program, feed, fetches, scope=self._scope, return_numpy=to_numpy)


class _Known(enum.IntEnum):
    """How much of an input a program is specialized for."""

    RANK = 1
    SHAPE = 2
    VALUE = 3


class Specializer:
    """For a model that cannot be imported from its declarations alone. It fixes as little as it can."""

    def __init__(self, file: ModelFile, shapes: Shapes, error: InputsNeededError) -> None:
        self._file, self._shapes = file, shapes
        # Of a sequence or an optional, only the rank is ever fixed.
        self._containers = {
            each.name for each in file.proto.graph.input if not each.type.HasField("tensor_type")
        }
        self._known = self._after(error, {})
        self._programs: dict[tuple[Any, ...], Loaded] = {}

    def run(
        self, executor: Executor, feed: dict[str, Any], outputs: Sequence[str], to_numpy: bool
    ) -> list[Any]:
        known = self._known
        while True:
            try:
                loaded = self._loaded(known, feed)
                break
            except InputsNeededError as error:
                if (more := self._after(error, known)) == known:
                    raise
                self._known = known = more
        fed = {name: value for name, value in feed.items() if known.get(name) is not _Known.VALUE}
        return loaded.run(executor, fed, outputs, to_numpy)

    def _loaded(self, known: Mapping[str, _Known], feed: Mapping[str, Any]) -> Loaded:
        shapes, constants = dict(self._shapes), {}
        for name in sorted(known.keys() & feed.keys()):
            if name in self._containers:
                shapes[name] = (None,) * _element_rank(feed[name])
            elif known[name] is _Known.VALUE:
                constants[name] = np.asarray(feed[name]).copy()
            else:
                shape = np.asarray(feed[name]).shape
                shapes[name] = shape if known[name] is _Known.SHAPE else (None,) * len(shape)
        values = ((name, array.shape, array.tobytes()) for name, array in constants.items())
        key = (*((name, tuple(shape)) for name, shape in shapes.items()), *values)
        if (found := self._programs.get(key)) is None:
            found = remember(self._programs, key, Loaded(self._file, shapes, constants), _MOST_PROGRAMS)
        return found

    def _after(self, error: InputsNeededError, known: Mapping[str, _Known]) -> dict[str, _Known]:
        """Ranks come first, since an unknown rank may be all that the other inputs are needed for."""
        if rankless := (error.inputs & (error.rankless | self._containers)) - known.keys():
            return {**known, **dict.fromkeys(rankless, _Known.RANK)}
        more = dict(known)
        for name in error.inputs - self._containers:
            has_open_size = name in error.declared and -1 in error.declared[name].shape
            more[name] = _Known.SHAPE if has_open_size else _Known.VALUE
        return more


def _element_rank(container: Any) -> int:
    """An empty container is taken to be for vectors."""
    elements = container if isinstance(container, list) else [] if container is None else [container]
    return int(np.ndim(elements[0])) if elements else 1


def runnable(file: ModelFile, shapes: Shapes) -> Loaded | Specializer:
    try:
        return Loaded(file, shapes, {})
    except InputsNeededError as error:
        return Specializer(file, shapes, error)
