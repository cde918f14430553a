"""The fast path: a bound segment as a built-in function of the feed dictionary.

It checks the feeds, allocates the results and runs the segment with no Python in between. It returns None and
leaves the state as it was if the feeds differ from the examples, the thread count has changed, no arena is
idle, an index is out of range, or Ctrl-C has undone the run. The general path then does the run, and explains
any error.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.graph.dtypes import INT32, INT64
from oarlock.kernels.compiler import FastPath
from oarlock.kernels.context import HostArray
from oarlock.kernels.cpu.codegen.arguments import WORD, Words
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import current_target
from oarlock.kernels.cpu.runtime import python_objects
from oarlock.kernels.cpu.runtime.python_functions import Builtin, bound_words
from oarlock.kernels.cpu.runtime.python_objects import ARRAY_SHAPE, LIST_LENGTH, item
from oarlock.kernels.cpu.runtime.threads import GENERATION
from oarlock.kernels.cpu.runtime.workers import INTERRUPTED, runtime

_PYTHON = (
    "PyDict_Next PyList_Append PyList_GetSlice PyList_New PyList_SetItem "
    "PyObject_CallNoArgs Py_DecRef Py_IncRef"
)


class BoundSegment(NamedTuple):
    """`table` is the address of its launch table, which stays valid for as long as `owner` lives."""

    table: int
    idle_arenas: list[HostArray]
    arena_bytes: int
    allocators: Sequence[Callable[[], HostArray]]
    owner: object


def make_fast_path(
    segment: BoundSegment,
    inputs: Sequence[HostArray],
    feeds: Sequence[tuple[HostArray, int | None]],
    fetches: Sequence[int],
) -> FastPath:
    """See `OffersFastPath.fast_path`. The function keeps the inputs alive, but not the example feeds."""
    fed, arenas = {position for _, position in feeds}, segment.idle_arenas
    # The list that the launch loop takes, with None for the feeds, the results and the arena.
    template = [None if position in fed else each for position, each in enumerate(inputs)]
    template += [None] * (len(segment.allocators) + 1)
    objects: list[object] = [template, list(segment.allocators), arenas, arenas.pop, np.ndarray, None]
    words = [runtime().run_address, segment.table, segment.arena_bytes]
    words += [ctypes.addressof(GENERATION), GENERATION.value, len(feeds)]
    for example, position in feeds:
        words += [-1 if position is None else position, id(example.dtype), example.ndim, *example.shape]
    words += [len(fetches), *fetches]
    dtypes = [example.dtype for example, _ in feeds]
    fast_path: FastPath = _builtin().bound_to(objects, words, (dtypes, segment.owner))
    return fast_path


@functools.cache
def _builtin() -> Builtin:
    python_objects.link(_PYTHON.split())
    return Builtin(compile_once("fast_path", current_target(), _write_module), "fast_path")


def _write_module() -> Module:
    function = Function(module := Module(), "fast_path", 2)
    feed, words = function.parameters[1], bound_words(function)
    template, allocators, idle, pop_idle, ndarray, none = words.take(6)
    run, table, arena_bytes, latest_generation, generation, feed_count = words.take(6)
    length, result_count = function.load(template + LIST_LENGTH), function.load(allocators + LIST_LENGTH)
    first_result = length - 1 - result_count
    # This list holds a reference to every array while the GIL is released.
    arrays = function.call("PyList_GetSlice", [template, function.word(0), length], INT64)

    def leave_if(condition: Register, result: Register | int) -> None:
        """A result of 0 raises the exception that is set."""
        with function.when(condition):
            function.call("Py_IncRef", [function.word(result)])
            function.call("Py_DecRef", [arrays])
            function.finish(result)

    leave_if(arrays.equals(0), 0)
    leave_if(~function.load(latest_generation).equals(generation), none)
    cursor, expected = function.stack_memory(2 * WORD), Variable(words.rest())
    function.store(cursor, 0)
    with function.loop(0, feed_count):
        leave_if(
            function.call("PyDict_Next", [feed, cursor, function.word(0), cursor + WORD], INT32).equals(0),
            none,
        )
        array, (position, dtype, rank) = function.load(cursor + WORD), Words(expected.value).take(3)
        leave_if(~function.load(array + python_objects.TYPE).equals(ndarray), none)
        flags = (
            function.load(array + python_objects.ARRAY_FLAGS, INT32) & python_objects.CONTIGUOUS_AND_ALIGNED
        )
        is_alike = (
            flags.equals(python_objects.CONTIGUOUS_AND_ALIGNED)
            & function.load(array + python_objects.ARRAY_DTYPE).equals(dtype)
            & function.load(array + python_objects.ARRAY_RANK, INT32).astype(INT64).equals(rank)
        )
        leave_if(~is_alike, none)
        with function.loop(0, rank * WORD, WORD) as offset:
            size = function.load(function.load(array + ARRAY_SHAPE) + offset)
            leave_if(~size.equals(function.load(expected.value + 3 * WORD + offset)), none)
        with function.when(position >= 0):
            function.call("Py_IncRef", [array])
            function.call("PyList_SetItem", [arrays, position, array], INT32)
        expected.value += (rank + 3) * WORD
    with function.loop(0, result_count) as number:
        result = function.call("PyObject_CallNoArgs", [item(allocators, number)], INT64)
        leave_if(result.equals(0), 0)
        function.call("PyList_SetItem", [arrays, first_result + number, result], INT32)
    fetch_count = function.load(expected.value)
    results = function.call("PyList_New", [fetch_count], INT64)
    leave_if(results.equals(0), 0)
    with function.loop(0, fetch_count) as number:
        result = item(arrays, first_result + function.load(expected.value + (number + 1) * WORD))
        function.call("Py_IncRef", [result])
        function.call("PyList_SetItem", [results, number, result], INT32)

    outcome = Variable(function.word(1))
    with function.when(function.load(idle + LIST_LENGTH) > 0):
        arena = function.call("PyObject_CallNoArgs", [pop_idle], INT64)
        function.call("PyList_SetItem", [arrays, length - 1, arena], INT32)
        with function.when(function.load(function.load(arena + ARRAY_SHAPE)) >= arena_bytes):
            outcome.value = function.call(run, [table, arrays], INT64)
        function.call("PyList_Append", [idle, arena], INT32)
    with function.when(~outcome.value.equals(0)):
        function.call("Py_DecRef", [results])
    leave_if(outcome.value.equals(INTERRUPTED), 0)
    leave_if(~outcome.value.equals(0), none)
    function.call("Py_DecRef", [arrays])
    function.finish(results)
    return module
