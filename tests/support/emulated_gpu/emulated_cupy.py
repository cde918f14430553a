"""The part of CuPy that the GPU context uses, over the simulated device's arrays.

Work runs when the host waits for it. Under capture it is recorded with its arguments frozen, as in a graph.
"""

import contextlib
import ctypes
import functools
import graphlib
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
from cupy.cuda import driver, nvrtc

from oarlock.kernels.simulated.arrays import ArrayModule, SimulatedArray
from support.emulated_gpu.emulated_kernels import Function, Module, compile_using_nvrtc
from support.emulated_gpu.work_queue import QUEUE

# What events read. A test may put a clock of its own here.
clock = time.perf_counter
HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
# The blocks of pinned memory, by address.
PINNED = weakref.WeakValueDictionary()


class CUDARuntimeError(RuntimeError):
    pass


class Devices(threading.local):
    """Each thread's current device. Setting one opens a context on it, and so does any use of CUDA."""

    # Those that any thread has opened.
    opened = set()  # noqa: RUF012
    current, has_context = 0, False

    def set(self, device):
        self.current = device
        self.use()

    def use(self):
        self.has_context = True
        self.opened.add(self.current)


DEVICES = Devices()


class Device:
    # An H100's. The zero keeps emulated code apart from real code in the disk cache.
    compute_capability = "090"

    def __init__(self, device):
        self.id = device

    def __enter__(self):
        self._previous = DEVICES.current
        DEVICES.set(self.id)

    def __exit__(self, *_):
        DEVICES.set(self._previous)


class Event:
    # How much work was queued before it.
    position = 0

    @property
    def done(self):
        return QUEUE.finished >= self.position

    def synchronize(self):
        DEVICES.use()
        QUEUE.finish()


class Graph:
    """Runs its nodes in the order least like the one they came in, so that a missing dependency shows."""

    def __init__(self):
        self.nodes, self.is_invalidated = [], False
        # Weak references: a graph does not keep the code of its kernels loaded.
        self.modules = set()

    def launch(self, stream):
        assert stream.graph is None, "a graph cannot be launched during a capture"
        assert all(module() for module in self.modules), "a kernel of the graph has been unloaded"
        self.replay(stream)

    def replay(self, stream):
        for number in self.order:
            stream.issue(self.nodes[number][0])

    @functools.cached_property
    def order(self):
        sorter = graphlib.TopologicalSorter({number: after for number, (_, after) in enumerate(self.nodes)})
        sorter.prepare()
        order, ready = [], []
        while sorter.is_active():
            ready = sorted([*ready, *sorter.get_ready()])
            order.append(ready.pop())
            sorter.done(order[-1])
        return order


class Stream(contextlib.nullcontext):
    by_pointer = {}  # noqa: RUF012
    done = True

    def __init__(self, non_blocking=False):
        super().__init__()
        self.ptr, self.graph, self.after = len(Stream.by_pointer) + 1, None, frozenset()
        Stream.by_pointer[self.ptr] = self
        DEVICES.use()

    def _check(self, graph):
        DEVICES.use()
        if graph is not None and graph.is_invalidated:
            raise CUDARuntimeError("cudaErrorStreamCaptureInvalidated")

    def issue(self, work):
        self._check(self.graph)
        if self.graph is None:
            QUEUE.add(work)
        else:
            self.graph.nodes.append((work, self.after))
            self.after = frozenset([len(self.graph.nodes) - 1])

    def begin_capture(self):
        if self.graph is not None:
            raise CUDARuntimeError("cudaErrorIllegalState")
        self.graph = Graph()

    def end_capture(self):
        graph, joined = self.graph, self.after
        for stream in Stream.by_pointer.values():
            stream.graph, stream.after = None, frozenset()
        self._check(graph)
        awaited = joined.union(*(after for _, after in graph.nodes))
        assert len(awaited) == len(graph.nodes), "a branch was not joined"
        return graph

    def synchronize(self):
        DEVICES.use()
        assert self.graph is None
        QUEUE.finish()

    def record(self, event=None):
        self._check(self.graph)
        if event is not None:  # Only an event that the caller has made can be timed.
            QUEUE.finish()
        event = event or Event()
        event.time, event.graph, event.after = clock(), self.graph, self.after
        event.position = QUEUE.queued
        return event

    def wait_event(self, event):
        self._check(self.graph or event.graph)
        self.graph, self.after = event.graph, self.after | event.after


def synchronize_device():
    """From any thread, this invalidates the captures under way. Their streams fail until those are ended."""
    QUEUE.finish()
    for stream in Stream.by_pointer.values():
        if stream.graph is not None:
            stream.graph.is_invalidated = True


def pinned_memory(size):
    DEVICES.use()
    memory = np.empty(size, np.uint8)
    PINNED[address := memory.ctypes.data] = memory
    # The pool of pinned memory knows nothing of streams, and hands a dropped block out again at once.
    weakref.finalize(memory, ctypes.memset, address, 0xFF, size).atexit = False
    return memory


def copy_async(to, source, size, kind, stream):
    """The driver takes its own copy of a pageable source, and waits before it writes pageable memory."""
    if kind == HOST_TO_DEVICE and source not in PINNED:
        source = ctypes.string_at(source, size)
    Stream.by_pointer[stream].issue(lambda: ctypes.memmove(to, source, size))
    if kind == DEVICE_TO_HOST and to not in PINNED:
        QUEUE.finish()


def set_async(to, byte, size, stream):
    Stream.by_pointer[stream].issue(lambda: ctypes.memset(to, byte, size))


class MemoryPool:
    """The memory of a dropped array stays with the pool until it is told to free it."""

    def __init__(self):
        self._used = self._cached = 0

    def count(self, memory):
        self._used += memory.nbytes
        weakref.finalize(memory, self._take_back, memory.nbytes)

    def _take_back(self, size):
        self._used, self._cached = self._used - size, self._cached + size

    def used_bytes(self):
        QUEUE.finish()
        return self._used

    def total_bytes(self):
        return self._used + self._cached

    def free_all_blocks(self, stream=None):
        synchronize_device()
        self._cached = 0


class EmulatedCuPy(ArrayModule):
    def __init__(self, place):
        super().__init__(place)
        self._pool = pool = MemoryPool()

        class Arrays(type):
            def __instancecheck__(cls, value):
                return isinstance(value, SimulatedArray) and value.place is place

            def __call__(cls, shape, dtype):
                DEVICES.use()
                # Poisoned, so that an element that is never written shows.
                memory = np.empty(shape, dtype)
                ctypes.memset(memory.ctypes.data, 0xFF, memory.nbytes)
                pool.count(memory)
                return SimulatedArray(memory, place)

        self.ndarray = Arrays("ndarray", (), {})
        self.cuda = SimpleNamespace(
            Device=Device,
            Event=Event,
            Module=Module,
            Stream=Stream,
            alloc_pinned_memory=pinned_memory,
            compiler=SimpleNamespace(compile_using_nvrtc=compile_using_nvrtc),
            driver=SimpleNamespace(
                **{name: value for name, value in vars(driver).items() if name.startswith("CU_")},
                ctxGetCurrent=lambda: int(DEVICES.has_context),
                funcSetAttribute=Function.set_attribute,
            ),
            nvrtc=nvrtc,
            get_current_stream=lambda: SimpleNamespace(ptr=0),
            get_elapsed_time=lambda start, end: 1000 * (end.time - start.time),
            runtime=SimpleNamespace(
                CUDARuntimeError=CUDARuntimeError,
                getDevice=lambda: DEVICES.current,
                setDevice=DEVICES.set,
                memcpyAsync=copy_async,
                memsetAsync=set_async,
                memcpyHostToDevice=HOST_TO_DEVICE,
                memcpyDeviceToHost=DEVICE_TO_HOST,
            ),
        )

    def get_default_memory_pool(self):
        return self._pool


def pointer(array):
    return SimpleNamespace(ptr=QUEUE.address_of(array._memory), device_id=array.place.device_id)
