"""The programs that a session runs: one, or one for each rank, shape or value that the import must know."""

import enum
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.runtime.scope import Scope
from oarlock.graph.support.caches import remember
from oarlock.onnx import load_into
from oarlock.onnx.graphs import InputsNeededError, Shapes
from oarlock.onnx.reading import ModelFile

_MOST_PROGRAMS = 16


class Loaded:
    """A program with a scope of its own. Of the inputs, those in `constants` are not fed."""

    def __init__(self, file: ModelFile, shapes: Shapes, constants: Mapping[str, Array]) -> None:
        self.scope, self.constants = Scope(), frozenset(constants)
        self.program, _, fetches = load_into(self.scope, file, shapes, constants)
        self.fetches = dict(zip((each.name for each in file.proto.graph.output), fetches, strict=True))
        # A program is a cycle of objects, so its prepacked weights would otherwise wait for the collector.
        weakref.finalize(self, self.program.changed).atexit = False


class _Known(enum.IntEnum):
    """How much of an input a program is specialized for."""

    RANK = 1
    SHAPE = 2
    VALUE = 3


class Specializer:
    """For a model that cannot be imported from its declarations alone. It fixes as little as it can."""

    def __init__(self, file: ModelFile, shapes: Shapes, error: InputsNeededError) -> None:
        self._file, self._shapes = file, shapes
        self._known = _after(error, {})
        self._programs: dict[tuple[Any, ...], Loaded] = {}

    def for_feed(self, feed: Mapping[str, Any]) -> Loaded:
        known = self._known
        while True:
            shapes, constants = dict(self._shapes), {}
            for name in sorted(known.keys() & feed.keys()):
                array = np.asarray(feed[name])
                if known[name] is _Known.VALUE:
                    constants[name] = array.copy()
                else:
                    shapes[name] = array.shape if known[name] is _Known.SHAPE else (None,) * array.ndim
            values = ((name, array.shape, array.tobytes()) for name, array in constants.items())
            key = (*((name, tuple(shape)) for name, shape in shapes.items()), *values)
            if (found := self._programs.get(key)) is not None:
                return found
            try:
                return remember(self._programs, key, Loaded(self._file, shapes, constants), _MOST_PROGRAMS)
            except InputsNeededError as error:
                if (more := _after(error, known)) == known:
                    raise
                self._known = known = more


def _after(error: InputsNeededError, known: Mapping[str, _Known]) -> dict[str, _Known]:
    """Ranks come first, since an unknown rank may be all that the other inputs are needed for."""
    if rankless := (error.inputs & error.rankless) - known.keys():
        return {**known, **dict.fromkeys(rankless, _Known.RANK)}
    return {**known, **{name: _Known(min(known.get(name, 1) + 1, _Known.VALUE)) for name in error.inputs}}
