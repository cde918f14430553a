"""Importing a model again, for values that are fed in place of the defaults built into its program."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.runtime.feeds import host_feed
from oarlock.graph import builder
from oarlock.graph.program import Program
from oarlock.graph.support.caches import remember
from oarlock.importing.model import Model
from oarlock.onnx.graphs import Shapes, declared_shape, import_model
from oarlock.onnx.reading import ModelFile, dtype_of, onnx

_MOST_PROGRAMS = 16


class Reimporter:
    """Imports the model with some inputs fixed, and caches the programs for the last few values.

    All of these programs share the weights of the program that was loaded.
    """

    def __init__(
        self, file: ModelFile, shapes: Shapes, constants: Mapping[str, Array], weights: Mapping[str, str]
    ) -> None:
        """`weights` maps the name that an import gives each weight to the name of the loaded variable."""
        self._file, self._shapes, self._constants, self._weights = file, shapes, constants, weights
        self._programs: dict[tuple[Any, ...], Program] = {}

    def __call__(self, values: Mapping[str, Any]) -> Program:
        file = self._file
        declared = {each.name: each for each in file.proto.graph.input}
        arrays = {name: _checked(declared[name], values[name]) for name in sorted(values)}
        key = tuple((name, array.shape, array.tobytes()) for name, array in arrays.items())
        if (program := self._programs.get(key)) is None:
            model = Model(file.title, self._weights)
            read = import_model(file, model, self._shapes, {**self._constants, **arrays})
            read.rename_weights({name: self._weights[name] for name in read.weights})
            read.program.defaults = None
            program = remember(self._programs, key, read.program, _MOST_PROGRAMS)
        return program


def _checked(declared: onnx.ValueInfoProto, value: Any) -> Array:
    """The value, if it passes the checks of a feed."""
    shape, dtype = declared_shape(declared), dtype_of(declared.type.tensor_type.elem_type)
    with builder.program_guard(Program()):
        variable = builder.declare_data(declared.name, np.shape(value) if shape is None else shape, dtype)
    return host_feed(variable, value)
