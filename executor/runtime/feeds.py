"""Checks the arrays that a caller feeds against the variables that take them."""

import copy
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.executor.dataflow import Dataflow, Value
from oarlock.executor.planner.names import check_feed_shape, fits
from oarlock.executor.runtime.scope import StateTensor
from oarlock.graph.dtypes import BFLOAT16, FLOATS, UINT16, DType, array_for
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Size
from oarlock.kernels.context import Array, DeviceContext, HostArray
from oarlock.kernels.lod import Offsets, level_part, require_cover
from oarlock.kernels.tensor import Tensor


def as_dictionary(feed: Any) -> dict[Any, Any]:
    # A loader gives a feed for each of its places. `dict` is tested first, as `Mapping` is slow.
    if isinstance(feed, (list, tuple)) and len(feed) == 1 and isinstance(feed[0], (dict, Mapping)):
        return dict(feed[0])
    if feed is not None and not isinstance(feed, Mapping):
        raise TypeError(f"feed must be a dict from names to arrays, but it is {type(feed).__name__}")
    return dict(feed or {})


def unwrapped(feed: dict[Any, Any], context: DeviceContext) -> tuple[dict[Any, Any], tuple[Any, ...]]:
    """The feed with arrays in place of tensors that have no LoD, and the keys of what is on the device."""
    feed, on_device, is_host = feed.copy(), [], context.place.is_host
    if StateTensor in map(type, feed.values()):
        _copy_state(feed)
    for key, value in feed.items():
        is_tensor = isinstance(value, Tensor)
        array = value.array if is_tensor else value
        if not is_host and (adopted := context.adopt(array)) is not None:
            on_device.append(key)
            array = adopted
        elif type(array) is not np.ndarray:
            continue
        if not (is_tensor and value.offsets):
            feed[key] = array
    return feed, tuple(on_device)


def _copy_state(feed: dict[Any, Any]) -> None:
    """Runs update a scope's tensors in place, so they are fed as copies from one consistent snapshot."""
    by_lock: dict[object, list[Any]] = {}
    for key, value in feed.items():
        if type(value) is StateTensor:
            by_lock.setdefault((scope := value.scope()) and scope.lock, []).append(key)
    for keys in by_lock.values():
        with feed[keys[0]].reading():
            feed.update({key: copy.copy(feed[key]) for key in keys})


class _Input(NamedTuple):
    variable: Variable
    is_on_device: bool
    # What an array that needs no conversion has. For a LoD tensor, which always does, the dtype is None.
    dtype: DType | None
    rank: int
    known_sizes: Callable[[Sequence[int]], object]
    expected: object


def _input(variable: Variable, is_on_device: bool) -> _Input:
    shape, dtype = variable.shape, None if variable.lod_level else variable.dtype
    axes = [axis for axis, size in enumerate(shape) if size >= 0]
    known_sizes = operator.itemgetter(*axes) if axes else len
    return _Input(variable, is_on_device, dtype, len(shape), known_sizes, known_sizes(shape))


class FeedChecker:
    """For the feeds of one request, in the order of their keys."""

    def __init__(self, variables: Sequence[Variable], on_device: Collection[str], flow: Dataflow) -> None:
        self._inputs = [_input(each, each.name in on_device) for each in variables]
        self._shared_sizes, self._level_feeds = _shared_sizes(flow.feeds), flow.level_feeds

    def checked(self, feed: Mapping[Any, Any]) -> list[Array]:
        """A row-major array for each of the plan's feeds: the caller's, then the parts of their LoDs."""
        arrays = list(feed.values())
        for position, (variable, is_on_device, dtype, rank, known_sizes, expected) in enumerate(self._inputs):
            value = arrays[position]
            if not (
                (type(value) is not Tensor if is_on_device else type(value) is np.ndarray)
                and value.dtype is dtype
                and len(shape := value.shape) == rank
                and known_sizes(shape) == expected
                and (flags := value.flags).c_contiguous
                and (is_on_device or flags.aligned)
            ):
                arrays[position] = _converted(variable, value, is_on_device)
        if self._level_feeds:
            values = list(feed.values())
            arrays += [
                level_part(values[at].offsets[level], part) for at, level, part in self._level_feeds.values()
            ]
        if self._shared_sizes:
            _check_shared_sizes(self._shared_sizes, arrays)
        return arrays


def _converted(variable: Variable, value: Any, is_on_device: bool) -> Array:
    offsets = _fed_offsets(variable, value)
    if is_on_device:
        array = _fitted(variable, value.array if isinstance(value, Tensor) else value)
        array = array if array.flags.c_contiguous else array.copy(order="C")
    else:
        array = host_feed(variable, value)
    if offsets:
        require_cover(offsets, array.shape, f"feed {variable.name!r}")
    return array


def _fitted(variable: Variable, array: Any) -> Any:
    """The array, once checked. A last axis of size 1 is added or dropped if the variable differs by that.

    Paddle's scripts feed labels of [n] for [n, 1] and the reverse. A loaded model takes only the rank that
    its file declares, as it does in the runtime that it was made for.
    """
    if array.dtype != variable.dtype:
        holds_bits = array.dtype == UINT16 and variable.dtype == BFLOAT16
        raise ValueError(
            f"feed {variable.name!r} has dtype {array.dtype}, but the variable's dtype is {variable.dtype}. "
            f"Arrays are never cast silently: feed array.astype({variable.dtype.name!r})"
            + ", or array.view('bfloat16') if it holds the bits of floats, as Paddle's do"
            * holds_bits
        )
    shape = given = array.shape
    if len(given) != variable.ndim and variable.name not in variable.block.program.file_names:
        if len(given) == variable.ndim - 1 and variable.shape[-1] == 1:
            shape = (*given, 1)
        elif len(given) == variable.ndim + 1 and given[-1] == 1:
            shape = given[:-1]
    if shape is given or not fits(variable, shape):
        check_feed_shape(variable, given)
        return array
    return array.reshape(shape)


def _fed_offsets(variable: Variable, value: Any) -> Offsets:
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


class _FedSize(NamedTuple):
    name: str
    position: int
    axis: int


def _shared_sizes(feeds: Mapping[str, Value]) -> list[tuple[_FedSize, _FedSize]]:
    """The open sizes of feeds that the program knows to be equal, as when a computed variable is fed."""
    first: dict[Size, _FedSize] = {}
    sizes = (
        (size, _FedSize(name, position, axis))
        for position, (name, value) in enumerate(feeds.items())
        for axis, size in enumerate(value.meta.shape)
        if not isinstance(size, int)
    )
    return [(first[size], fed) for size, fed in sizes if first.setdefault(size, fed) is not fed]


def _check_shared_sizes(pairs: list[tuple[_FedSize, _FedSize]], arrays: list[Array]) -> None:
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
    fitted: HostArray = _fitted(variable, array)
    return np.require(fitted, requirements=["C", "A"])


def _from_python(variable: Variable, value: Any) -> HostArray:
    try:
        given = array_for(value, variable.dtype)
        if given.dtype.kind in "OSUc":
            raise ValueError("it holds something other than real numbers that fit")
        with np.errstate(all="ignore"):
            array = given.astype(variable.dtype)
        if variable.dtype not in FLOATS and not np.array_equal(array, given):
            raise ValueError("that would change its values")
    except ValueError as error:
        raise ValueError(f"feed {variable.name!r} cannot be made a {variable.dtype} array: {error}") from None
    return array
