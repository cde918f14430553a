"""Turning a list of samples into a feed."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from oarlock.arguments import Array
from oarlock.executor.planner.names import check_feed_shape, fed_variable
from oarlock.graph.builder import default_main_program
from oarlock.graph.dtypes import FLOATS, array_for
from oarlock.graph.program import Program, Variable
from oarlock.io.batches import fed_variables, require_one_place
from oarlock.kernels.tensor import Tensor

__all__ = ["DataFeeder"]


class DataFeeder:
    """A sample has a field for each variable of `feed_list`, which may also give their names in `program`."""

    def __init__(
        self, feed_list: Sequence[Variable | str], place: Any, program: Program | None = None
    ) -> None:
        require_one_place(place)
        block = (default_main_program() if program is None else program).global_block()
        if isinstance(feed_list, list | tuple):
            feed_list = [fed_variable(block, each) if isinstance(each, str) else each for each in feed_list]
        self._variables = fed_variables(feed_list)
        self.feed_names, self.place = [each.name for each in self._variables], place

    def feed(self, iterable: Iterable[Sequence[Any]]) -> dict[str, Tensor]:
        """Each field is cast to its variable's dtype, and reshaped if its number of axes differs.

        For a variable with a `lod_level`, the field is a sequence, nested that many deep.
        """
        samples = list(iterable)
        for sample in samples:
            if (count := len(sample) if hasattr(sample, "__len__") else "no") != len(self._variables):
                raise ValueError(
                    f"a sample has {count} fields, but feed_list has {len(self._variables)}: "
                    f"{self.feed_names}. Give a list of samples, each a tuple of its fields"
                )
        return {
            variable.name: _tensor(variable, [sample[position] for sample in samples])
            for position, variable in enumerate(self._variables)
        }


def _tensor(variable: Variable, rows: list[Any]) -> Tensor:
    lengths = []
    for _ in range(variable.lod_level):
        if not all(hasattr(sequence, "__len__") for sequence in rows):
            raise ValueError(
                f"{variable.name!r} has lod_level {variable.lod_level}, so its field must be a sequence "
                "that is nested that many deep"
            )
        lengths.append([len(sequence) for sequence in rows])
        rows = [row for sequence in rows for row in sequence]
    array = _stacked(variable, rows)
    check_feed_shape(variable, array.shape)
    tensor = Tensor(array)
    tensor.set_recursive_sequence_lengths(lengths)
    return tensor


def _stacked(variable: Variable, rows: list[Any]) -> Array:
    try:
        given = array_for(rows, variable.dtype)
        with np.errstate(invalid="ignore"):
            array = given.astype(variable.dtype, copy=False)
        if variable.dtype not in FLOATS and given.dtype.kind in "iuf" and not np.array_equal(array, given):
            raise ValueError("the cast would change its values")
        if array.ndim != variable.ndim and variable.shape.count(-1) <= 1:
            return array.reshape(variable.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the field for {variable.name!r} cannot be made {variable.meta}: {error}") from None
    return array
