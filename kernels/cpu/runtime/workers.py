"""The native loop that walks a launch table, and the worker threads that it hands tasks to.

Launches run one after the other (`table.py`, `jumps.py`), and the tasks of one launch side by side
(`tasks.py`). Task i is offered to worker i, and the caller takes back what no worker has started, so a
sleeping or descheduled worker delays nobody. Tasks beyond one for each thread go to whoever is free. The
split is fixed at bind, so the result does not depend on who ran what.

Between the tasks of a long run, the main thread takes the GIL now and then to run signal handlers. A handler
must see the state of a whole step. So a run that writes a window of state early has all signals held
(`CPUExecutable`), and after that write it is undone before a handler is called.

Memory ordering. ARM reorders plain loads and stores, so threads may rely only on the following. Every atomic
operation is sequentially consistent, and so a read acquires and a write releases.

- A worker's state is only ever accessed atomically, and it orders all else. The caller fills the mailbox and
  the queue while the state is idle, and then offers the task. The worker reads them only after it has won
  the exchange from offered to running, since the caller may take a task back and offer another.
- The worker's return to idle publishes its results, and the caller waits for every worker's before the next
  launch. So a task sees all that earlier launches wrote, on any thread. Tasks of one launch share no bytes
  that one of them writes, apart from the error slot.
- The first task to fail claims the error slot atomically. The index and the limit that it then adds are read
  only once the launch is over.
- The flag in mailbox 0 hands the workers, with their mailboxes, from one calling thread to the next.
- Machine code is published as data is, but a core must also discard instructions that it fetched earlier.
- All else that threads share, such as the idle arenas and `GENERATION`, is accessed with the GIL held.
"""

import ctypes
import platform
import sys
import threading
import time

import numpy as np

from oarlock.graph.dtypes import INT32, INT64
from oarlock.graph.support.interrupts import allow_interrupts, is_interrupt_waiting
from oarlock.graph.support.locks import FORK_LOCK, at_fork
from oarlock.kernels.aligned_memory import aligned_bytes
from oarlock.kernels.context import HostArray
from oarlock.kernels.cpu.codegen.arguments import WORD, Words, load_fields
from oarlock.kernels.cpu.codegen.builder import Function, Module, Register, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import CACHE_LINE, current_target
from oarlock.kernels.cpu.runtime import python_objects
from oarlock.kernels.cpu.runtime.python_objects import ARRAY_DATA, LIST_LENGTH, item
from oarlock.kernels.cpu.runtime.tasks import (
    IS_JUMP,
    LAUNCH_BYTES,
    NEXT_LAUNCH_SLOT,
    SCRATCH_BYTES,
    Header,
    LaunchWords,
    edge,
    piece_grid,
    task_bounds,
)
from oarlock.kernels.cpu.runtime.threads import GENERATION, MOST_THREADS

# The arena begins with the error slot: the number of the failed check (from 1), the index and the limit.
# The caller's scratch memory follows.
ERROR_BYTES = 256
ARENA_HEADER = ERROR_BYTES + SCRATCH_BYTES
# In the error slot: a signal handler has raised.
INTERRUPTED = -1
# In the error slot: the run was stopped for a signal, whose handler has yet to run.
UNDONE = -2

# Each worker has a mailbox of two cache lines, so that no two share a line. Mailbox 0 is shared. It holds
# the flag that a caller is using the workers, the queue of further tasks, the main thread's identifier and
# the addresses of three Python objects.
_MAILBOX = 128
_STATE, _LAUNCH, _BASES, _ASLEEP, _LOCK, _SCRATCH, _QUEUE, _NUMBER = (WORD * index for index in range(8))
_NEXT = WORD
_MAIN_THREAD, _ALLOW_INTERRUPTS, _IS_INTERRUPT_WAITING, _TRUE = (WORD * index for index in range(8, 12))
_IDLE, _OFFERED, _RUNNING = range(3)
# About 100 microseconds: longer than the Python between two steps, too short to show as idle load.
_SPINS = 4000
_SPINS_BETWEEN_YIELDS = 128
_NANOSECONDS_BETWEEN_SIGNAL_CHECKS = 50_000_000
_PYTHON = (
    "PyErr_CheckSignals PyEval_RestoreThread PyEval_SaveThread PyObject_CallNoArgs PyThread_acquire_lock "
    "PyThread_get_thread_ident PyThread_release_lock Py_DecRef"
)


def _spin(function: Function, spins: Variable) -> None:
    """One iteration of a busy wait. It yields now and then, as the awaited thread may need this core."""
    spins.value += 1
    with function.when((spins.value % _SPINS_BETWEEN_YIELDS).equals(0)):
        function.call("SwitchToThread" if sys.platform == "win32" else "sched_yield", [], INT32)
    if platform.machine().lower() in ("x86_64", "amd64"):
        function.call("llvm.x86.sse2.pause", [])
    # ARM's `yield` does nothing on most cores, whereas this barrier takes about as long as `pause`.
    _discard_fetched_instructions(function)


def _discard_fetched_instructions(function: Function) -> None:
    """ARM requires this of a core before it runs code that another has written, as any thread's JIT may."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        function.call("llvm.aarch64.isb", ["i32 15"])


def _has_failed(bases: Register) -> Register:
    return ~bases.function.atomic_load(bases.function.load(bases - WORD)).equals(0)


def _run_task(
    launch: Register, number: Register, bases: Register, scratch: Register, watch: Register
) -> None:
    launch.function.call("run_task", [launch, number, bases, scratch, watch], INT64)


def _check_signals(watch: Register) -> None:
    """`watch` is the argument of `check_signals`, or 0 where the run must not stop."""
    with watch.function.when(~watch.equals(0)):
        watch.function.call("check_signals", [watch], INT64)


def _write_run_task(module: Module) -> None:
    function = Function(module, "run_task", 5)
    launch, number, bases, scratch, watch = function.parameters
    at, (bounds, members) = load_fields(launch, LaunchWords), task_bounds(launch, number)
    partials = function.load(bases - WORD) + at.partials + number * at.partial_bytes
    with function.loop(partials, partials + at.partial_bytes, CACHE_LINE) as line:
        function.store(line, function.constant(0, INT64, CACHE_LINE // WORD))

    def call(bounds: list[Register]) -> None:
        function.call(at.kernel, [at.arguments, bases, *bounds, scratch, *members, partials], INT64)
        _check_signals(watch)

    with function.when(at.pieces <= 1):
        call(bounds)
        function.finish()
    top, bottom, left, right = bounds
    rows, columns = piece_grid(at, bottom - top, right - left)
    with (
        function.loop(0, rows.parts) as row,
        function.loop(0, columns.parts) as column,
    ):
        with function.when(_has_failed(bases)):
            function.finish()
        call(
            [
                *(top + edge(rows, row + end) for end in (0, 1)),
                *(left + edge(columns, column + end) for end in (0, 1)),
            ]
        )
    function.finish()


def _run_queued(
    queue: Register, launch: Register, bases: Register, scratch: Register, watch: Register
) -> None:
    function, count = queue.function, load_fields(launch, LaunchWords).tasks
    with function.forever() as leave:
        leave.when(function.atomic_load(queue + _NEXT) >= count)
        number = function.fetch_add(queue + _NEXT)
        leave.when((number >= count) | _has_failed(bases))
        _run_task(launch, number, bases, scratch, watch)


def _nanoseconds(function: Function) -> Register:
    """Reads a monotonic clock. Windows and POSIX have no such function in common."""
    if sys.platform == "win32":
        return function.call("GetTickCount64", [], INT64) * 1_000_000
    now = function.stack_memory(2 * WORD)
    function.call("clock_gettime", [f"i32 {time.CLOCK_MONOTONIC}", now], INT32)
    return function.load(now) * 1_000_000_000 + function.load(now + WORD)


def _write_check_signals(module: Module) -> None:
    """check_signals([time of the last check, thread state, arena, mailboxes, has written])"""
    function = Function(module, "check_signals", 1)
    (watch,) = function.parameters
    last, thread, arena, mailboxes, has_written = Words(watch).take(5)
    is_due = _nanoseconds(function) - last > _NANOSECONDS_BETWEEN_SIGNAL_CHECKS
    with function.when(is_due & function.atomic_load(arena).equals(0)):
        function.call("PyEval_RestoreThread", [thread])
        returned = Variable(function.word(0))
        with function.when(function.call("PyErr_CheckSignals", [], INT32).equals(0)):
            callee = function.load(
                mailboxes + (has_written > 0).select(_IS_INTERRUPT_WAITING, _ALLOW_INTERRUPTS)
            )
            returned.value = function.call("PyObject_CallNoArgs", [callee], INT64)
            function.call("Py_DecRef", [returned.value])
        with function.when(returned.value.equals(0)):
            function.exchange(arena, INTERRUPTED)
        with function.when(returned.value.equals(function.load(mailboxes + _TRUE))):
            function.compare_exchange(arena, 0, UNDONE)
        function.call("PyEval_SaveThread", [], INT64)
        function.store(watch, _nanoseconds(function))
    function.finish()


def _write_worker(module: Module) -> None:
    function = Function(module, "work", 1)
    (mailbox,) = function.parameters
    spins = Variable(function.word(0))
    with function.forever():
        for is_offered in function.either(function.atomic_load(mailbox + _STATE).equals(_OFFERED)):
            if is_offered:
                # The caller may be writing this word for another task, so it is good only for a prefetch.
                function.prefetch(function.load(mailbox + _BASES))
                with function.when(function.compare_exchange(mailbox + _STATE, _OFFERED, _RUNNING)):
                    _discard_fetched_instructions(function)
                    launch, number, bases, scratch = (
                        function.load(mailbox + each) for each in (_LAUNCH, _NUMBER, _BASES, _SCRATCH)
                    )
                    _run_task(launch, number, bases, scratch, function.word(0))
                    with function.when((queue := function.load(mailbox + _QUEUE)) > 0):
                        _run_queued(queue, launch, bases, scratch, function.word(0))
                    function.exchange(mailbox + _STATE, _IDLE)
                spins.value = function.word(0)
            else:
                _spin(function, spins)
        with function.when(spins.value > _SPINS):
            # The caller reclaims a task that it offers just as this worker falls asleep.
            function.exchange(mailbox + _ASLEEP, 1)
            function.call("PyThread_acquire_lock", [function.load(mailbox + _LOCK), "i32 1"], INT32)
            spins.value = function.word(0)
    function.finish()


def _share_tasks(
    launch: Register,
    count: Register,
    header: Header[Register],
    bases: Register,
    scratch: Register,
    watch: Register,
) -> None:
    function, mailboxes = launch.function, header.mailboxes
    # Each cache line that moves between cores delays the launch, so the queue is touched only if needed.
    has_queue = count > header.threads
    with function.when(has_queue):
        function.store(mailboxes + _NEXT, header.threads)
    count = count.at_most(header.threads)
    with function.loop(1, count) as worker:
        mailbox = mailboxes + worker * _MAILBOX
        function.store(mailbox + _LAUNCH, launch)
        function.store(mailbox + _BASES, bases)
        function.store(mailbox + _QUEUE, has_queue.select(mailboxes, 0))
        function.exchange(mailbox + _STATE, _OFFERED)
        with function.when(function.atomic_load(mailbox + _ASLEEP).equals(1)):
            function.exchange(mailbox + _ASLEEP, 0)
            function.call("PyThread_release_lock", [function.load(mailbox + _LOCK)])
    _run_task(launch, function.word(0), bases, scratch, watch)
    with function.when(has_queue):
        _run_queued(mailboxes, launch, bases, scratch, watch)
    with function.loop(1, count) as worker:
        state = mailboxes + worker * _MAILBOX + _STATE
        with (
            function.when(function.atomic_load(state).equals(_OFFERED)),
            function.when(function.compare_exchange(state, _OFFERED, _IDLE)),
            function.when(~_has_failed(bases)),
        ):
            _run_task(launch, worker, bases, scratch, watch)
    with function.loop(1, count) as worker:
        spins = Variable(function.word(0))
        with function.forever() as leave:
            leave.when(function.atomic_load(mailboxes + worker * _MAILBOX + _STATE).equals(_IDLE))
            _spin(function, spins)
            # A worker may be in a task of many pieces.
            with function.when(spins.value > _SPINS):
                _check_signals(watch)


def _undo(header: Header[Register], begun: Register, bases: Register, scratch: Register) -> None:
    """Takes back the writes to state of the launches up to `begun`."""
    function = bases.function
    # The error slot is cleared meanwhile, since a task stops early while it is set.
    failure = function.load(slot := function.load(bases - WORD))
    function.store(slot, 0)
    with function.loop(header.first_undo, header.undo_end, LAUNCH_BYTES) as launch:
        at = load_fields(launch, LaunchWords)
        with function.when(at.undoes <= begun), function.loop(0, at.tasks) as number:
            _run_task(launch, number, bases, scratch, function.word(0))
    function.store(slot, failure)


def _write_run(module: Module) -> None:
    """run(table, list of arrays with the arena last) releases the GIL, and returns the error slot."""
    function = Function(module, "run", 2)
    table, arrays = function.parameters
    _discard_fetched_instructions(function)
    header = load_fields(table, Header)
    mailboxes = header.mailboxes
    length = function.load(arrays + LIST_LENGTH)
    # `bases` holds each array's address by its slot. The arena's is also at slot -1.
    on_stack = function.stack_memory((header.negative_slots + length) * WORD) + header.negative_slots * WORD
    bases = header.kept_bases.equals(0).select(on_stack, header.kept_bases)
    with function.loop(0, length) as number:
        function.store(bases + number * WORD, function.load(item(arrays, number) + ARRAY_DATA))
    arena = function.load(bases + (length - 1) * WORD)
    function.store(bases - WORD, arena)
    function.store(arena, 0)

    scratch, thread = arena + header.scratch, function.call("PyEval_SaveThread", [], INT64)
    watched, stoppable_end = function.stack_memory(5 * WORD), Variable(function.word(0))
    with function.when(header.stoppable_end > 0):
        # It returns an unsigned long, which has 32 bits on Windows.
        caller = function.call("PyThread_get_thread_ident", [], np.dtype("ulong")).astype(INT64)
        with function.when(caller.equals(function.load(mailboxes + _MAIN_THREAD))):
            stoppable_end.value = header.stoppable_end
            for position, word in enumerate((_nanoseconds(function), thread, arena, mailboxes)):
                function.store(watched + position * WORD, word)

    has_workers, begun = Variable(function.word(0).equals(1)), Variable(function.word(0))
    # State is written for good by the last launches, which are skipped after a failure.
    following = Variable(header.first)
    with function.forever() as leave:
        launch = following.value
        leave.when((launch < header.first) | (launch >= header.end) | _has_failed(bases))
        at, begun.value, following.value = load_fields(launch, LaunchWords), launch, launch + LAUNCH_BYTES
        count = at.tasks
        function.store(watched + 4 * WORD, (launch >= header.first_write).astype(INT64))
        with function.when((count > 1) & ~has_workers.value):
            has_workers.value = function.compare_exchange(mailboxes, 0, 1)
        watch = (launch < stoppable_end.value).select(watched, 0)
        with function.when(count.equals(IS_JUMP)):
            following.value = launch + function.call(at.kernel, [at.arguments, bases], INT64) * LAUNCH_BYTES
            _check_signals(watch)
        for is_shared in function.either((count > 1) & has_workers.value):
            if is_shared:
                _share_tasks(launch, count, header, bases, scratch, watch)
            else:
                with function.loop(0, count) as number, function.when(~_has_failed(bases)):
                    _run_task(launch, number, bases, scratch, watch)
    function.store(bases + NEXT_LAUNCH_SLOT * WORD, following.value)
    with function.when(has_workers.value):
        function.exchange(mailboxes, 0)
    with function.when(_has_failed(bases)):
        _undo(header, begun.value, bases, scratch)
    function.call("PyEval_RestoreThread", [thread])
    function.finish(function.load(arena))


def _write_runtime() -> Module:
    module = Module()
    _write_run(module)
    _write_run_task(module)
    _write_check_signals(module)
    _write_worker(module)
    return module


class Runtime:
    def __init__(self) -> None:
        python_objects.check_layout()
        self._mailboxes = aligned_bytes(MOST_THREADS * _MAILBOX).view(np.int64).reshape(MOST_THREADS, -1)
        self.mailboxes: int = self._mailboxes.ctypes.data
        self._scratch: dict[int, HostArray] = {}
        self._reset(threading.main_thread().ident or 0)
        python_objects.link(_PYTHON.split())
        self._code = compile_once("runtime", current_target(), _write_runtime)
        self.run_address = self._code.address("run")
        # It is called with the GIL, so that what a signal handler raises comes out of the call.
        self.run = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(self.run_address)
        # Workers outlive the interpreter's clean-up, so their code and mailboxes must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        at_fork(after_in_child=self._reset_in_child)

    def _reset(self, main_thread: int) -> None:
        self.workers = 0
        self._mailboxes[:] = 0
        self._mailboxes[0, _MAIN_THREAD // WORD] = main_thread
        self._mailboxes[0, _ALLOW_INTERRUPTS // WORD] = id(allow_interrupts)
        self._mailboxes[0, _IS_INTERRUPT_WAITING // WORD] = id(is_interrupt_waiting)
        self._mailboxes[0, _TRUE // WORD] = id(True)

    def _reset_in_child(self) -> None:
        """A child has none of our threads. Its first runs, which take no fast path, start new ones."""
        self._reset(threading.get_ident())
        GENERATION.value += 1

    def start_workers(self, count: int) -> None:
        """Starts workers until there are `count`. They never end, and sleep when no run needs them."""
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
            ("PyThread_acquire_lock", ctypes.pythonapi)
        )
        start = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)(
            ("PyThread_start_new_thread", ctypes.pythonapi)
        )
        with FORK_LOCK:
            while self.workers < count:
                scratch = self._scratch.setdefault(self.workers, aligned_bytes(SCRATCH_BYTES))
                self.workers += 1
                mailbox = self._mailboxes[self.workers]
                mailbox[_LOCK // WORD] = lock = allocate()
                mailbox[_SCRATCH // WORD] = scratch.ctypes.data
                mailbox[_NUMBER // WORD] = self.workers
                acquire(lock, 1)
                # If no thread can be started, the caller takes back that worker's tasks.
                start(self._code.address("work"), mailbox.ctypes.data)


_runtime: list[Runtime] = []


def runtime() -> Runtime:
    if not _runtime:
        with FORK_LOCK:
            if not _runtime:
                _runtime.append(Runtime())
    return _runtime[0]
