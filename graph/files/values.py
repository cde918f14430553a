"""Attributes and schedulers' states as strict JSON and back. Types and values are kept exactly."""

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from oarlock.graph import dtypes
from oarlock.graph.files.container import Array

Expected = TypeVar("Expected")
_MOST_DEPTH = 16


def expect(value: Any, kind: type[Expected], what: str) -> Expected:
    """A part of a document, if it has exactly that type."""
    if type(value) is not kind:
        raise ValueError(f"{what} must be of type {kind.__name__}, but it is {reprlib.repr(value)}")
    return value


def named_dtype(name: Any) -> dtypes.DType:
    """Unlike `as_dtype`, this hands NumPy no string to parse."""
    for dtype in dtypes.ALL:
        if dtype.name == name:
            return dtype
    raise ValueError(f"dtype {reprlib.repr(name)} is not supported")


def named_tensor(name: Any, tensors: Mapping[str, Array]) -> Array:
    if expect(name, str, "a tensor's name") not in tensors:
        raise ValueError(f"it refers to a tensor {name!r} that it does not hold")
    return tensors[name]


def rebuilt(
    root: Any,
    on_leaf: Callable[[Any], Any] = lambda leaf: leaf,
    on_dict: Callable[[dict[Any, Any]], dict[Any, Any]] = lambda entries: entries,
) -> Any:
    """A copy in plain dicts, lists, tuples and strings. `on_dict` gets each dict after its members."""

    def plain(value: Any) -> Any:
        return str.__str__(value) if isinstance(value, str) else value

    def walk(value: Any, depth: int) -> Any:
        if depth > _MOST_DEPTH:
            raise TypeError(f"a file cannot hold values that nest more than {_MOST_DEPTH} deep")
        if isinstance(value, Mapping):
            return on_dict({plain(key): walk(member, depth + 1) for key, member in value.items()})
        if type(value) in (list, tuple):
            return type(value)(walk(member, depth + 1) for member in value)
        return on_leaf(plain(value))

    return walk(root, 0)


def encode(value: Any, tensors: dict[str, Array], depth: int = 0) -> Any:
    """Arrays are added to `tensors`. Raises TypeError for what a file cannot hold."""
    if depth > _MOST_DEPTH:
        raise TypeError(f"a file cannot hold values that nest more than {_MOST_DEPTH} deep")
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        sign = "-" if math.copysign(1, value) < 0 else ""
        return value if math.isfinite(value) else {"float": f"{sign}{abs(value)}"}
    if value is ...:
        return {"ellipsis": None}
    if isinstance(value, np.dtype):
        return {"dtype": dtypes.as_dtype(value).name}
    if isinstance(value, np.ndarray | np.generic):
        dtypes.as_dtype(value.dtype)
        name = f"@constant/{len(tensors)}"
        while name in tensors:
            name += "_"
        tensors[name] = np.asarray(value)
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if kind in (tuple, list):
        members = [encode(member, tensors, depth + 1) for member in value]
        return members if kind is tuple else {"list": members}
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {"dict": {key: encode(member, tensors, depth + 1) for key, member in value.items()}}
    raise TypeError(
        "a file holds numbers, strings, None, dtypes, arrays, and plain tuples, lists and dictionaries of "
        f"them, but not {reprlib.repr(value)} of type {kind.__name__}"
    )


def decode(value: Any, tensors: Mapping[str, Array], depth: int = 0) -> Any:
    if depth > _MOST_DEPTH:
        raise ValueError(f"a value nests more than {_MOST_DEPTH} deep")
    if isinstance(value, list):
        return tuple(decode(member, tensors, depth + 1) for member in value)
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("float", "inf" | "-inf" | "nan" | "-nan" as text)]:
            return float(text)
        case [("ellipsis", None)]:
            return ...
        case [("dtype", name)]:
            return named_dtype(name)
        case [("array", name)]:
            array = named_tensor(name, tensors).view()
            array.flags.writeable = False
            return array
        case [("scalar", name)]:
            return named_tensor(name, tensors).reshape(())[()]
        case [("list", list(members))]:
            return [decode(member, tensors, depth + 1) for member in members]
        case [("dict", dict(entries))]:
            return {key: decode(member, tensors, depth + 1) for key, member in entries.items()}
    raise ValueError(f"{reprlib.repr(value)} is not a value of the format")
