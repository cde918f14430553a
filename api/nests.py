"""Tensors nested in lists, tuples and dictionaries, as loops carry them."""

from collections.abc import Callable, Iterable
from typing import Any


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """`nest` with `function` of everything in its lists, tuples and dictionaries that is not None."""
    if isinstance(nest, dict):
        mapped = {key: map_leaves(function, nest[key]) for key in sorted(nest)}
        return {key: mapped[key] for key in nest}
    if isinstance(nest, list | tuple):
        members = [map_leaves(function, member) for member in nest]
        return type(nest)(*members) if hasattr(nest, "_fields") else type(nest)(members)
    return None if nest is None else function(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


def arranged(values: Iterable[Any], like: Any) -> Any:
    """The inverse of `leaves`."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), like)
