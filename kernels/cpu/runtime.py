"""The native loop that walks a launch table, and the worker threads that it hands tasks to.

A table is the address of the mailboxes, and then a series of launches that ends with a 0. A launch is a count
and that many tasks, each [function, arguments, four bounds].
 Task i is offered to worker i, and the caller takes back what no
worker has started, so a sleeping or descheduled worker delays nobody. Tasks beyond one for each thread go
to whoever is free. The split is fixed at bind, so the result does not depend on who ran what.
"""

import ctypes
import os
import platform
import threading

import numpy as np

from oarlock.graph.dtypes import INT32, INT64
from oarlock.kernels.cpu import python_objects
from oarlock.kernels.cpu.builder import WORD, Function, Module, Value, Variable, Words
from oarlock.kernels.cpu.jit import compile_lock, compile_once
from oarlock.kernels.cpu.memory import aligned_bytes
from oarlock.kernels.cpu.python_objects import ARRAY_DATA, LIST_LENGTH, item
from oarlock.kernels.cpu.target import current_target
from oarlock.kernels.cpu.tasks import SCRATCH_BYTES
from oarlock.kernels.cpu.threads import get_num_threads as thread_count

TASK_WORDS = 6
# The arena begins with the error slot: the number of the failed check (from 1), the index and the limit.
# The caller's scratch memory follows.
_ERROR_BYTES = 256
ARENA_HEADER = _ERROR_BYTES + SCRATCH_BYTES

# Each mailbox has two cache lines to itself. Number 0 has the flag that a caller has the workers, and the
# queue of further tasks.
_MAILBOX = 128
_STATE, _TASK, _BASES, _ASLEEP, _LOCK, _SCRATCH, _QUEUE = (WORD * index for index in range(7))
_NEXT, _COUNT, _FIRST, _THREADS = (WORD * index for index in range(1, 5))
_IDLE, _OFFERED, _RUNNING = range(3)
# About 100 microseconds: longer than the Python between two steps, too short to show as idle load.
_SPINS = 4000


def _pause(function: Function) -> None:
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        function.call("llvm.x86.sse2.pause", [])
    elif machine in ("aarch64", "arm64"):
        function.call("llvm.aarch64.isb", ["i32 15"])


def _run_task(task: Value, bases: Value, scratch: Value) -> None:
    kernel, arguments, *bounds = Words(task).take(TASK_WORDS)
    task.function.call(kernel, [arguments, bases, *bounds, scratch], INT64)


def _run_queued(queue: Value, bases: Value, scratch: Value) -> None:
    function = queue.function
    with function.forever() as leave:
        leave.when(function.atomic_load(queue + _NEXT) >= function.load(queue + _COUNT))
        number = function.take_number(queue + _NEXT)
        leave.when(number >= function.load(queue + _COUNT))
        _run_task(function.load(queue + _FIRST) + number * (TASK_WORDS * WORD), bases, scratch)


def _write_worker(module: Module) -> None:
    function = Function(module, "work", 1)
    (mailbox,) = function.parameters
    spins = Variable(function.word(0))
    with function.forever():
        for is_offered in function.either(function.atomic_load(mailbox + _STATE).equals(_OFFERED)):
            if is_offered:
                with function.when(function.replace_if(mailbox + _STATE, _OFFERED, _RUNNING)):
                    memory = function.load(mailbox + _BASES), function.load(mailbox + _SCRATCH)
                    _run_task(function.load(mailbox + _TASK), *memory)
                    _run_queued(function.load(mailbox + _QUEUE), *memory)
                    function.exchange(mailbox + _STATE, _IDLE)
                spins.value = function.word(0)
            else:
                _pause(function)
                spins.value += 1
        with function.when(spins.value > _SPINS):
            # An offer that slips in just before this is taken back by the caller, and the next one wakes us.
            function.exchange(mailbox + _ASLEEP, 1)
            function.call("PyThread_acquire_lock", [function.load(mailbox + _LOCK), "i32 1"], INT32)
            spins.value = function.word(0)
    function.finish()


def _share_tasks(
    function: Function, tasks: Value, count: Value, bases: Value, scratch: Value, mailboxes: Value
) -> None:
    function.store(mailboxes + _FIRST, tasks)
    function.store(mailboxes + _COUNT, count)
    count = count.at_most(function.load(mailboxes + _THREADS))
    function.store(mailboxes + _NEXT, count)
    with function.loop(1, count) as worker:
        mailbox = mailboxes + worker * _MAILBOX
        function.store(mailbox + _TASK, tasks + worker * (TASK_WORDS * WORD))
        function.store(mailbox + _BASES, bases)
        function.exchange(mailbox + _STATE, _OFFERED)
        with function.when(function.atomic_load(mailbox + _ASLEEP).equals(1)):
            function.exchange(mailbox + _ASLEEP, 0)
            function.call("PyThread_release_lock", [function.load(mailbox + _LOCK)])
    _run_task(tasks, bases, scratch)
    _run_queued(mailboxes, bases, scratch)
    with function.loop(1, count) as worker:
        state = mailboxes + worker * _MAILBOX + _STATE
        with (
            function.when(function.atomic_load(state).equals(_OFFERED)),
            function.when(function.replace_if(state, _OFFERED, _IDLE)),
        ):
            _run_task(tasks + worker * (TASK_WORDS * WORD), bases, scratch)
    with function.loop(1, count) as worker:
        spins = Variable(function.word(0))
        with function.forever() as leave:
            leave.when(function.atomic_load(mailboxes + worker * _MAILBOX + _STATE).equals(_IDLE))
            _pause(function)
            spins.value += 1
            if os.name == "posix":  # The worker may be waiting for this very core.
                with function.when(spins.value > _SPINS):
                    function.call("sched_yield", [], INT32)


def _write_run(module: Module) -> None:
    """run(table, list of arrays with the arena last) returns the number of the check that failed, or 0."""
    function = Function(module, "run", 2)
    table, arrays = function.parameters
    mailboxes = function.load(table)
    length = function.load(arrays + LIST_LENGTH)
    # The arena's slot is -1.
    bases = function.stack_memory((length + 1) * WORD) + WORD
    with function.loop(0, length) as number:
        function.store(bases + number * WORD, function.load(item(arrays, number) + ARRAY_DATA))
    arena = function.load(bases + (length - 1) * WORD)
    function.store(bases - WORD, arena)
    function.store(arena, 0)

    launch, has_workers = Variable(table + WORD), Variable(function.word(0).equals(1))
    with function.forever() as leave:
        count, tasks = function.load(launch.value), launch.value + WORD
        # State is written by the last launches, so stopping here leaves it as it was.
        leave.when(count.equals(0) | ~function.load(arena).equals(0))
        with function.when((count > 1) & ~has_workers.value):
            has_workers.value = function.replace_if(mailboxes, 0, 1)
        launch.value = end = tasks + count * (TASK_WORDS * WORD)
        for is_shared in function.either((count > 1) & has_workers.value):
            if is_shared:
                _share_tasks(function, tasks, count, bases, arena + _ERROR_BYTES, mailboxes)
            else:
                with function.loop(tasks, end, TASK_WORDS * WORD) as task:
                    _run_task(task, bases, arena + _ERROR_BYTES)
    with function.when(has_workers.value):
        function.exchange(mailboxes, 0)
    function.finish(function.load(arena))


def _write_runtime() -> Module:
    module = Module()
    _write_run(module)
    _write_worker(module)
    return module


class Runtime:
    def __init__(self) -> None:
        python_objects.check_layout()
        self._mailboxes = aligned_bytes(thread_count() * _MAILBOX).view(np.int64).reshape(thread_count(), -1)
        self._mailboxes[:] = 0
        self._lock = threading.Lock()
        self._workers = 0
        self._scratch = aligned_bytes(thread_count() * SCRATCH_BYTES).reshape(thread_count(), -1)
        self.mailboxes: int = self._mailboxes.ctypes.data
        self._mailboxes[0, _THREADS // WORD] = thread_count()
        python_objects.link(["PyThread_acquire_lock", "PyThread_release_lock"])
        self._code = compile_once("runtime", current_target(), _write_runtime)
        self.run_address = self._code.address("run")
        # Releases the GIL for the whole call.
        self.run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(self.run_address)
        # Workers outlive the interpreter's clean-up, so their code and mailboxes must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    def start_workers(self, count: int) -> None:
        """Makes sure that there are that many, or as many as make `thread_count()` with the caller."""
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
            ("PyThread_acquire_lock", ctypes.pythonapi)
        )
        start = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)(
            ("PyThread_start_new_thread", ctypes.pythonapi)
        )
        with self._lock:
            while self._workers < min(count, thread_count() - 1):
                self._workers += 1
                mailbox = self._mailboxes[self._workers]
                mailbox[_LOCK // WORD] = lock = allocate()
                mailbox[_SCRATCH // WORD] = self._scratch[self._workers].ctypes.data
                mailbox[_QUEUE // WORD] = self.mailboxes
                acquire(lock, 1)
                # If no thread can be started, the caller takes back that worker's tasks.
                start(self._code.address("work"), mailbox.ctypes.data)

    def _restart(self) -> None:
        """A forked child has none of its parent's threads."""
        count, self._workers, self._lock = self._workers, 0, threading.Lock()
        self._mailboxes[:] = 0
        self._mailboxes[0, _THREADS // WORD] = thread_count()
        self.start_workers(count)


_runtime: list[Runtime] = []


def runtime() -> Runtime:
    with compile_lock:
        if not _runtime:
            _runtime.append(Runtime())
        return _runtime[0]
