"""A bound segment as a built-in function of the feed dictionary.

It checks the feeds, allocates the results and runs the segment with no Python in between. Whatever is unusual
it leaves to the caller, by returning None with nothing done: other feeds, no idle arena, or a failed check,
after which the state is still as it was.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock.graph.dtypes import INT32, INT64
from oarlock.kernels import turns
from oarlock.kernels.context import HostArray
from oarlock.kernels.cpu.codegen.builder import WORD, Function, Module, Register, Variable, Words
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import current_target
from oarlock.kernels.cpu.runtime import python_objects
from oarlock.kernels.cpu.runtime.python_functions import Builtin, bound_words
from oarlock.kernels.cpu.runtime.python_objects import ARRAY_SHAPE, LIST_LENGTH, item
from oarlock.kernels.cpu.runtime.workers import INTERRUPTED, runtime
from oarlock.kernels.versions import CHANGES

Shortcut: TypeAlias = Callable[[dict[str, Any]], list[HostArray] | None]
_PYTHON = (
    "PyDict_Next PyList_Append PyList_GetSlice PyList_SetItem "
    "PyObject_CallNoArgs Py_DecRef Py_IncRef PyDict_DelItem PyDict_SetItem PyDict_Size "
    "PyLong_FromUnsignedLongLong PyObject_CallOneArg PyObject_GetAttr PyThread_get_thread_ident"
)


def make_shortcut(
    table: int,
    idle_arenas: list[HostArray],
    arena_bytes: int,
    inputs: Sequence[HostArray | None],
    feeds: Sequence[tuple[HostArray, int]],
    allocators: Sequence[Callable[[], HostArray]],
    owner: object,
) -> Shortcut:
    """`feeds` are examples, each with its position among the `inputs` or -1. `owner` keeps `table`."""
    objects: list[object] = [
        [*inputs, *[None] * (len(allocators) + 1)],
        list(allocators),
        idle_arenas,
        idle_arenas.pop,
        np.ndarray,
        None,
    ]
    words = [runtime().run_address, table, arena_bytes, len(feeds)]
    for example, position in feeds:
        words += [position, id(example.dtype), example.ndim, *example.shape]
    dtypes = [example.dtype for example, _ in feeds]
    shortcut: Shortcut = _builtins()[0].bound_to(objects, words, (dtypes, owner))
    return shortcut


def taking_turns(
    shortcut: Shortcut, claim: turns.Claim, as_of: int, overtaken: Callable[[], None]
) -> Shortcut:
    """The shortcut in its turn, unless a rebinding after number `as_of` has replaced arrays that it holds.

    If there is a rebinding while it runs, `overtaken` is called before the turn ends.
    """

    def if_current(feed: dict[str, Any]) -> list[HostArray] | None:
        if CHANGES.last_rebinding != as_of:
            return None
        try:
            return shortcut(feed)
        finally:
            if CHANGES.last_rebinding != as_of:
                overtaken()

    in_python = functools.partial(turns.in_turn, claim, if_current)
    objects: list[object] = [shortcut, in_python, overtaken, claim, as_of]
    objects += [turns.queue, turns.sleepers, turns.wake, CHANGES, "last_rebinding"]
    alone: Shortcut = _builtins()[1].bound_to(objects, [])
    return alone


def recogniser(request: list[Any], answer: object) -> Callable[[list[Any]], object]:
    """A function of [feed dict, fetch list, scope, ...] that gives `answer` for this request, or else None.

    Names, fetches and all the rest must be the very same objects. Of the scope it keeps only the address.
    """
    feed, fetches, scope, *others = request
    objects = [answer, dict, list, None, list(feed), list(fetches), others]
    recognise: Callable[[list[Any]], object] = _builtins()[2].bound_to(objects, [id(scope)])
    return recognise


@functools.cache
def _builtins() -> list[Builtin]:
    python_objects.link(_PYTHON.split())
    code = compile_once("shortcut", current_target(), _write_module)
    return [Builtin(code, name) for name in ("shortcut", "shortcut_in_turn", "recognise")]


def _write_module() -> Module:
    module = Module()
    _write_shortcut(Function(module, "shortcut", 2))
    _write_turn(Function(module, "shortcut_in_turn", 2))
    _write_recogniser(Function(module, "recognise", 2))
    return module


def _write_recogniser(function: Function) -> None:
    request, words = function.parameters[1], bound_words(function)
    answer, dict_type, list_type, none, names, fetches, others, scope = words.take(8)
    feed, given = item(request, 0), item(request, 1)

    def require(first: Register, second: Register) -> None:
        with function.when(~first.equals(second)):
            function.call("Py_IncRef", [none])
            function.finish(none)

    def length(items: Register) -> Register:
        return function.load(items + LIST_LENGTH)

    require(item(request, 2), scope)
    with function.loop(0, length(others)) as number:
        require(item(request, number + 3), item(others, number))
    require(function.load(given + python_objects.TYPE), list_type)
    require(length(given), length(fetches))
    with function.loop(0, length(fetches)) as number:
        require(item(given, number), item(fetches, number))
    require(function.load(feed + python_objects.TYPE), dict_type)
    require(function.call("PyDict_Size", [feed], INT64), length(names))
    cursor = function.stack_memory(2 * WORD)
    function.store(cursor, 0)
    with function.loop(0, length(names)) as number:
        function.call("PyDict_Next", [feed, cursor, cursor + WORD, function.word(0)], INT32)
        require(function.load(cursor + WORD), item(names, number))
    function.call("Py_IncRef", [answer])
    function.finish(answer)


def _write_turn(function: Function) -> None:
    """What `turns.in_turn` does when no other run is under way, in a tenth of the time."""
    feed, words = function.parameters[1], bound_words(function)
    shortcut, in_python, overtaken, claim, as_of = words.take(5)
    queue, sleepers, wake, changes, attribute = words.take(5)
    results = Variable(function.word(0))

    def is_stale() -> Register:
        latest = function.call("PyObject_GetAttr", [changes, attribute], INT64)
        function.call("Py_DecRef", [latest])
        return ~latest.equals(as_of)

    def call_if(condition: Callable[[], Register], callee: Register) -> None:
        """Python cannot be called with an exception set, and a run that raises has changed no state."""
        with function.when(~results.value.equals(0)), function.when(condition()):
            returned = function.call("PyObject_CallNoArgs", [callee], INT64)
            function.call("Py_DecRef", [returned.equals(0).select(results.value, returned)])
            results.value = returned.equals(0).select(0, results.value)

    with function.when(is_stale() | (function.call("PyDict_Size", [queue], INT64) > 0)):
        function.finish(function.call("PyObject_CallOneArg", [in_python, feed], INT64))
    thread = function.call(
        "PyLong_FromUnsignedLongLong", [function.call("PyThread_get_thread_ident", [], INT64)], INT64
    )
    with (
        function.when(~thread.equals(0)),
        function.when(function.call("PyDict_SetItem", [queue, thread, claim], INT32).equals(0)),
    ):
        results.value = function.call("PyObject_CallOneArg", [shortcut, feed], INT64)
        call_if(is_stale, overtaken)
        function.call("PyDict_DelItem", [queue, thread], INT32)
    function.call("Py_DecRef", [thread])
    # After an exception, the sleepers wake by themselves.
    call_if(lambda: function.call("PyDict_Size", [sleepers], INT64) > 0, wake)
    function.finish(results.value)


def _write_shortcut(function: Function) -> None:
    feed, words = function.parameters[1], bound_words(function)
    template, allocators, idle, pop_idle, ndarray, none, run, table, arena_bytes, feed_count = words.take(10)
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
            outcome.value = function.call(run, [table, arrays], INT64)
        function.call("PyList_Append", [idle, arena], INT32)
    with function.when(~outcome.value.equals(0)):
        function.call("Py_DecRef", [results])
    leave_if(outcome.value.equals(INTERRUPTED), 0)
    leave_if(outcome.value > 0, none)
    function.call("Py_DecRef", [arrays])
    function.finish(results)
