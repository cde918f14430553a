"""Checks the arrays that a caller feeds against the variables that take them."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from oarlock.executor.dataflow import Value
from oarlock.executor.planner.requests import check_feed_shape
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.sizes import Size
from oarlock.graph.variable import Variable
from oarlock.kernels.context import Array, HostArray
from oarlock.kernels.lod import Offsets, require_cover
from oarlock.kernels.tensor import Tensor
from oarlock.kernels.turns import Claim, turn


def check_feed(variable: Variable, array: Array) -> None:
    if array.dtype != variable.dtype:
        raise ValueError(
            f"feed {variable.name!r} has dtype {array.dtype}, but the variable's dtype is {variable.dtype}. "
            f"Arrays are never cast silently: feed array.astype({variable.dtype.name!r})"
        )
    check_feed_shape(variable, array.shape)


def fed_offsets(variable: Variable, value: Any) -> Offsets:
    """The LoD of what is fed, which must have as many levels as the variable declares."""
    offsets = value.offsets if isinstance(value, Tensor) else ()
    # Sequences of one row each are just a batch, which is how fluid's scripts feed single words.
    if offsets and not variable.lod_level and all(np.all(np.diff(level) == 1) for level in offsets):
        require_cover(offsets, tuple(value.shape()), f"feed {variable.name!r}")
        return ()
    if len(offsets) != variable.lod_level:
        advice = (
            "feed the result of create_lod_tensor(rows, lengths), with a list of lengths for each level"
            if variable.lod_level
            else f"declare it with lod_level={len(offsets)}, or feed numpy.array(tensor)"
        )
        raise ValueError(
            f"feed {variable.name!r} has {len(offsets)} levels of LoD, but the variable's lod_level is "
            f"{variable.lod_level}; {advice}"
        )
    return offsets


def with_state_copied(feed: Mapping[Any, Any]) -> dict[Any, Any]:
    """Runs update a scope's tensors in place, so a feed takes copies, all from between the same steps."""
    state = {name: each for name, each in feed.items() if type(each) is Tensor and each.is_state}
    with turn(Claim(frozenset(each.state_key for each in state.values()), frozenset())):
        return {**feed, **{name: copy.copy(each) for name, each in state.items()}}


def refuse_lod_fetches(fetched: list[Variable]) -> None:
    for variable in fetched:
        if variable.lod_level:
            raise RuntimeError(
                f"cannot return {variable!r} as a NumPy array, which has no LoD; pass return_numpy=False, or "
                "fetch to_dense(x)"
            )


class FedSize(NamedTuple):
    name: str
    position: int
    axis: int


def shared_sizes(feeds: Mapping[str, Value]) -> list[tuple[FedSize, FedSize]]:
    """The open sizes of feeds that the program knows to be equal, as when a computed variable is fed."""
    first: dict[Size, FedSize] = {}
    sizes = (
        (size, FedSize(name, position, axis))
        for position, (name, value) in enumerate(feeds.items())
        for axis, size in enumerate(value.meta.shape)
        if not isinstance(size, int)
    )
    return [(first[size], fed) for size, fed in sizes if first.setdefault(size, fed) is not fed]


def check_shared_sizes(pairs: list[tuple[FedSize, FedSize]], arrays: list[Array]) -> None:
    for one, other in pairs:
        size, other_size = (arrays[each.position].shape[each.axis] for each in (one, other))
        if size != other_size:
            raise ValueError(
                f"axis {one.axis} of feed {one.name!r} and axis {other.axis} of feed {other.name!r} are one "
                f"size in the program, but they are fed as {size} and {other_size}; make them equal"
            )


def host_feed(variable: Variable, value: Any) -> HostArray:
    """`value` as a row-major, aligned array. Python numbers and lists take the variable's dtype."""
    if isinstance(value, int | float | list | tuple | range) and not isinstance(value, np.generic):
        array = _from_python(variable, value)
    elif isinstance(value, Tensor) and value.place.is_host and value.array is not None:
        array = value.array
    elif hasattr(value, "__array__") and not isinstance(value, Variable):
        array = np.asarray(value)
    else:
        raise TypeError(
            f"feed {variable.name!r} must be an array, a list or a number, but it is {type(value).__name__}"
        )
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    check_feed(variable, array)
    return np.require(array, requirements=["C", "A"])


def _from_python(variable: Variable, value: Any) -> HostArray:
    try:
        given = np.asarray(value)
        if given.dtype.kind in "OSUc":
            raise ValueError("it holds something other than real numbers that fit")
        with np.errstate(all="ignore"):
            array = given.astype(variable.dtype)
        if variable.dtype not in FLOATS and not np.array_equal(array, given):
            raise ValueError("that would change its values")
    except ValueError as error:
        raise ValueError(f"feed {variable.name!r} cannot be made a {variable.dtype} array: {error}") from None
    return array
