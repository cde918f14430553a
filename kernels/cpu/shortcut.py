"""A bound segment as a built-in function of the feed dictionary.

It checks the feeds, allocates the results and runs the segment with no Python in between. Whatever is unusual
it leaves to the caller, by returning None with nothing done: other feeds, no idle arena, or a failed check,
after which the state is still as it was.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock.graph.dtypes import INT32, INT64
from oarlock.kernels.context import HostArray
from oarlock.kernels.cpu import python_objects
from oarlock.kernels.cpu.builder import WORD, Function, Module, Value, Variable, Words
from oarlock.kernels.cpu.jit import compile_once
from oarlock.kernels.cpu.memory import idle_arenas
from oarlock.kernels.cpu.python_objects import ARRAY_DATA, ARRAY_SHAPE, LIST_LENGTH, item
from oarlock.kernels.cpu.runtime import runtime
from oarlock.kernels.cpu.target import current_target

Shortcut: TypeAlias = Callable[[dict[str, Any]], list[HostArray] | None]
_ONE_ARGUMENT = 8
_PYTHON = (
    "PyDict_Next PyEval_RestoreThread PyEval_SaveThread PyList_Append PyList_GetSlice PyList_SetItem "
    "PyObject_CallNoArgs Py_DecRef Py_IncRef"
)


def make_shortcut(
    table: int,
    arena_bytes: int,
    inputs: Sequence[HostArray | None],
    feeds: Sequence[tuple[HostArray, int]],
    allocators: Sequence[Callable[[], HostArray]],
    owner: object,
) -> Shortcut:
    """`feeds` are examples, each with its position among the `inputs` or -1. `owner` keeps `table`."""
    objects = [
        [*inputs, *[None] * (len(allocators) + 1)],
        list(allocators),
        idle_arenas,
        idle_arenas.pop,
        np.ndarray,
        None,
    ]
    words = [*map(id, objects), runtime().run_address, table, arena_bytes, len(feeds)]
    for example, position in feeds:
        words += [position, id(example.dtype), example.ndim, *example.shape]
    kept = [np.array(words, np.int64), objects, [example.dtype for example, _ in feeds], owner]
    new_function, definition, _ = _definition()
    shortcut: Shortcut = new_function(definition, kept, None)
    return shortcut


@functools.cache
def _definition() -> tuple[Any, Any, object]:
    """What makes a built-in function, its `PyMethodDef`, and what that points to."""
    python_objects.link(_PYTHON.split())
    code, name = (
        compile_once("shortcut", current_target(), _write_shortcut),
        ctypes.create_string_buffer(b"run"),
    )
    definition = (ctypes.c_int64 * 4)(ctypes.addressof(name), code.address(), _ONE_ARGUMENT, 0)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    made = signature(("PyCFunction_NewEx", ctypes.pythonapi)), definition, (code, name)
    # Python reads the definition as it frees a function, which may be after it has cleared this module.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
    return made


def _write_shortcut() -> Module:
    module = Module()
    function = Function(module, "kernel", 2)
    kept, feed = function.parameters
    words = Words(function.load(item(kept, 0) + ARRAY_DATA))
    template, allocators, idle, pop_idle, ndarray, none, run, table, arena_bytes, feed_count = words.take(10)
    length, result_count = function.load(template + LIST_LENGTH), function.load(allocators + LIST_LENGTH)
    first_result = length - 1 - result_count
    # This list holds a reference to every array while the GIL is released.
    arrays = function.call("PyList_GetSlice", [template, function.word(0), length], INT64)

    def leave_if(condition: Value, result: Value | int) -> None:
        """A result of 0 raises the exception that is set."""
        with function.when(condition):
            function.call("Py_IncRef", [function.word(result)])
            function.call("Py_DecRef", [arrays])
            function.finish(result)

    leave_if(arrays.equals(0), 0)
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
    results = function.call("PyList_GetSlice", [arrays, first_result, length - 1], INT64)
    leave_if(results.equals(0), 0)

    outcome = Variable(function.word(1))
    with function.when(function.load(idle + LIST_LENGTH) > 0):
        arena = function.call("PyObject_CallNoArgs", [pop_idle], INT64)
        function.call("PyList_SetItem", [arrays, length - 1, arena], INT32)
        with function.when(function.load(function.load(arena + ARRAY_SHAPE)) >= arena_bytes):
            thread = function.call("PyEval_SaveThread", [], INT64)
            outcome.value = function.call(run, [table, arrays], INT64)
            function.call("PyEval_RestoreThread", [thread])
        function.call("PyList_Append", [idle, arena], INT32)
    with function.when(outcome.value > 0):
        function.call("Py_DecRef", [results])
    leave_if(outcome.value > 0, none)
    function.call("Py_DecRef", [arrays])
    function.finish(results)
    return module
