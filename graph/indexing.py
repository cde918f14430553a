"""`variable[...]`, as NumPy reads it: integers, slices, None, an ellipsis and one array of indices."""

import operator
from typing import Any

import numpy as np

from oarlock.graph.builder import apply, literal
from oarlock.graph.variable import Variable


def index_variable(variable: Variable, index: Any) -> Variable:
    entries = [_entry(each) for each in (index if isinstance(index, tuple) else (index,))]
    arrays = [number for number, entry in enumerate(entries) if isinstance(entry, Variable) and entry.ndim]
    if len(arrays) > 1:
        raise NotImplementedError(
            "indexing with more than one array of indices is not supported; use gather twice"
        )
    # NumPy counts integers as arrays of indices, and puts the indexed axes first if those are not adjacent.
    picks = [number for number, entry in enumerate(entries) if isinstance(entry, Variable | int)]
    to_front = bool(arrays) and picks[-1] - picks[0] >= len(picks)

    result, axis, gathered = variable, 0, range(0)
    for entry in _expand_ellipsis(entries, variable):
        if entry is None:
            result = apply("unsqueeze", result, axes=(axis,))
            axis += 1
        elif isinstance(entry, slice):
            bounds = [
                None if each is None else _integer(each) for each in (entry.start, entry.stop, entry.step)
            ]
            if any(bound is not None for bound in bounds):
                start, end, step = bounds
                result = apply(
                    "slice", result, axis=axis, start=start, end=end, step=1 if step is None else step
                )
            axis += 1
        elif isinstance(entry, Variable) and entry.ndim:
            result = apply("gather", result, entry, axis=axis)
            gathered = range(axis, axis + entry.ndim)
            axis += entry.ndim
        else:
            result = apply("select", result, axis=axis, index=entry)
    if to_front:
        result = apply(
            "transpose", result, perm=(*gathered, *(a for a in range(result.ndim) if a not in gathered))
        )
    return apply("assign", variable) if result is variable else result


def _integer(value: Any) -> Any:
    if isinstance(value, Variable):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"an index must be an integer, a slice, None, ... or integer array, not {value!r}"
        ) from None


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if isinstance(entry, list | tuple | range | np.ndarray | bool | np.bool_):
        array = np.asarray(entry)
        entry = literal(array if array.size else array.astype(np.int64))
    if isinstance(entry, Variable) and entry.dtype == np.bool_:
        raise NotImplementedError("indexing with a boolean mask is not supported; use where()")
    return _integer(entry)


def _expand_ellipsis(entries: list[Any], variable: Variable) -> list[Any]:
    used = sum(entry is not None and entry is not ... for entry in entries)
    if used > variable.ndim:
        raise IndexError(f"{used} indices are too many for {variable!r}")
    if sum(entry is ... for entry in entries) > 1:
        raise IndexError("an index can have only one ellipsis (...)")
    skipped = [slice(None)] * (variable.ndim - used)
    return [each for entry in entries for each in (skipped if entry is ... else [entry])]
