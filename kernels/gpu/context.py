"""An NVIDIA GPU's context: its stream, memory, copies and graph capture."""

import collections
import contextlib
import functools
import math
import os
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from oarlock.graph.dtypes import DType
from oarlock.graph.places import Place
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.graph.support.locks import at_fork
from oarlock.kernels.compiler import Compiler
from oarlock.kernels.context import Array, DeviceContext, HostArray, MemoryUse, raise_for_invalid
from oarlock.kernels.gpu.arena import Arena
from oarlock.kernels.gpu.branches import BRANCHES, Footprint, assign_branches
from oarlock.kernels.gpu.devices import load_cupy, refuse_after_fork, switch_device
from oarlock.kernels.gpu.errors import ErrorSlot

_DLPACK_CUDA = 2
Resource = TypeVar("Resource")


class _Activation(threading.local):
    """Makes the device and the stream current. Entering it again inside costs next to nothing."""

    def __init__(self, context: "GPUContext") -> None:
        self._cuda, self._device_id, self._stream = context.xp.cuda, context.place.device_id, context.stream
        self._depth, self._hold = 0, context.hold
        self.borrowed: list[Array] = []

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            cuda = self._cuda
            self._outer_device = switch_device(cuda, self._device_id)
            self._outer_stream = cuda.get_current_stream()
            self._stream.__enter__()
            if self._outer_stream.ptr:
                self._stream.wait_event(self._outer_stream.record())

    def __exit__(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            if self.borrowed:
                self._hold(self.borrowed)
                self.borrowed = []
            if self._outer_stream.ptr:
                self._outer_stream.wait_event(self._stream.record())
            self._stream.__exit__(None, None, None)
            if self._outer_device is not None:
                self._cuda.runtime.setDevice(self._outer_device)


class _Refusal(_Activation):
    def __enter__(self) -> None:
        refuse_after_fork()


class _EventTimer:
    def __init__(self, context: "GPUContext") -> None:
        self._context = context
        self._start = self._end = self._record()

    def _record(self) -> Any:
        with self._context.on_device():
            return self._context.stream.record(self._context.xp.cuda.Event())

    def stop(self) -> None:
        self._end = self._record()

    def seconds(self) -> float:
        with self._context.on_device():
            self._end.synchronize()
            return float(self._context.xp.cuda.get_elapsed_time(self._start, self._end)) / 1000


class GPUContext(DeviceContext):
    """All work goes to one stream, in order, so one arena serves every segment and thread.

    CUDA orders that stream with the default one, which CuPy and PyTorch use unless told otherwise. A
    caller's own current CuPy stream is ordered with it by events.
    """

    def __init__(self, place: Place, create_compiler: Callable[["GPUContext"], Compiler]) -> None:
        super().__init__(place)
        cupy = self.xp = load_cupy(place.device_id)
        self._process = os.getpid()
        self.device = cupy.cuda.Device(place.device_id)
        self.memory_pool = cupy.get_default_memory_pool()
        # Lets compiled float32 matmuls and convolutions round their operands to 10 bits.
        self.allow_tf32 = False
        # Held while a segment is queued, so that its launches stay together.
        self.lock = threading.RLock()
        with self.on_device():
            self.stream = cupy.cuda.Stream()
            # Capturing on the working stream would swallow other threads' work.
            self.branches = [cupy.cuda.Stream(non_blocking=True) for _ in range(BRANCHES)]
        self._activation = _Activation(self)
        self.arena, self._peak_bytes = Arena(self), 0
        self._held: collections.deque[tuple[Any, Any]] = collections.deque()
        self._compiler = create_compiler(self)
        self._resources: dict[object, Any] = {}
        self._per_thread = threading.local()
        at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        """Makes a forked child refuse the device. Every use of it begins by entering the activation."""
        self._activation = _Refusal(self)
        self.arena.size = 0

    @property
    def errors(self) -> ErrorSlot:
        """The calling thread's error slot."""
        try:
            slot: ErrorSlot = self._per_thread.errors
        except AttributeError:
            slot = self._per_thread.errors = ErrorSlot(self)
        return slot

    @property
    def compiler(self) -> Compiler:
        return self._compiler

    def activate(self) -> _Activation:
        return self._activation

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """Makes the device current for CUDA calls outside `activate`, which would otherwise open another."""
        previous = switch_device(self.xp.cuda, self.place.device_id)
        try:
            yield
        finally:
            if previous is not None:
                self.xp.cuda.runtime.setDevice(previous)

    def memory_use(self) -> MemoryUse:
        with self.on_device():
            reserved = self.memory_pool.total_bytes()
            return MemoryUse(self.memory_pool.used_bytes(), reserved, max(reserved, self._peak_bytes))

    def free_cached_memory(self) -> None:
        """Gives the driver the blocks that our stream has returned to the pool. That waits for the device."""
        self._peak_bytes = self.memory_use().peak_reserved
        with self.on_device():
            self.memory_pool.free_all_blocks(self.stream)

    def wait(self) -> None:
        with self._activation:
            self.stream.synchronize()
        if (errors := self.errors).pending:
            errors.raise_recorded()

    def raise_pending(self) -> None:
        self.errors.raise_pending()

    def unsettled(self) -> Callable[[], None] | None:
        return errors.raise_pending if (errors := self.errors).pending else None

    def hold(self, memory: Any) -> None:
        """Keeps memory that our pool does not own alive until the work queued so far is done."""
        # A forked child finalizes the objects of its parent's other threads, even before `_disown` runs.
        if self._process != os.getpid():
            return
        with self.lock, self.on_device():
            self._held.append((self.stream.record(), memory))
            while self._held and self._held[0][0].done:
                self._held.popleft()

    def device_timer(self) -> _EventTimer:
        return _EventTimer(self)

    def allocate(self, shape: Sequence[Any], dtype: DType) -> Array:
        with self._activation:
            try:
                return self.xp.ndarray(tuple(shape), dtype)
            except MemoryError:
                # An earlier, larger run may have left an arena that is mostly idle.
                with self.lock:
                    self.arena.drop()
                return self.xp.ndarray(tuple(shape), dtype)

    def allocate_pinned(self, shape: Sequence[int], dtype: DType) -> HostArray:
        """Host memory that the device can reach directly."""
        count = math.prod(shape)
        try:
            with self._activation:
                memory = self.xp.cuda.alloc_pinned_memory(max(count * dtype.itemsize, 1))
        except self.xp.cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(
                f"cannot pin {count * dtype.itemsize:,} bytes of host memory ({error})"
            ) from None
        return np.frombuffer(memory, dtype, count).reshape(shape)

    def adopt(self, value: Any) -> Array | None:
        if not isinstance(value, self.xp.ndarray):
            if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
                return None
            if value.__dlpack_device__()[0] != _DLPACK_CUDA:
                return None
            value = self.xp.from_dlpack(value)
            # Its owner may reuse the memory, on a stream of its own, as soon as we let go.
            self._activation.borrowed.append(value)
        if value.data.device_id != self.place.device_id and value.size:
            raise ValueError(
                f"the array is on gpu:{value.data.device_id}, not {self.place}; copy it there first"
            )
        return value

    def to_device(self, array: HostArray) -> Array:
        """Goes through pinned memory, so that it neither waits nor reads `array` after returning."""
        runtime = self.xp.cuda.runtime
        with self._activation, self.copies.making(to_host=False):
            result, staged = (
                self.allocate(array.shape, array.dtype),
                self.allocate_pinned(array.shape, array.dtype),
            )
            staged[...] = array
            kind = runtime.memcpyHostToDevice
            runtime.memcpyAsync(result.data.ptr, staged.ctypes.data, staged.nbytes, kind, self.stream.ptr)
            self.hold(staged)
        return result

    def to_host(self, array: Array) -> HostArray:
        runtime, result = self.xp.cuda.runtime, np.empty(array.shape, array.dtype)
        with self._activation, self.copies.making(to_host=True):
            source = array if array.flags.c_contiguous else array.copy(order="C")
            runtime.memcpyAsync(
                result.ctypes.data,
                source.data.ptr,
                result.nbytes,
                runtime.memcpyDeviceToHost,
                self.stream.ptr,
            )
            self.wait()
        return result

    def send_words(self, address: int, words: "array[int]") -> None:
        """Writes a control block. The driver takes its own copy of so few pageable bytes, without a wait."""
        runtime, (source, count) = self.xp.cuda.runtime, words.buffer_info()
        runtime.memcpyAsync(
            address, source, count * words.itemsize, runtime.memcpyHostToDevice, self.stream.ptr
        )

    def capture(self, launches: Sequence[Callable[[Any], None]], footprints: Sequence[Footprint]) -> Any:
        """A CUDA graph of what each `launch(stream)` queues, or None if the capture was invalidated.

        Another thread does that by waiting for the whole device. Every call on the capturing streams then
        fails until the capture is ended, so it is ended whatever happens.
        """
        with uninterrupted():
            self.branches[0].begin_capture()
            try:
                self._issue_on_branches(launches, footprints)
            except BaseException as error:
                if self._end_capture() is None and isinstance(error, RuntimeError):
                    return None
                raise
            return self._end_capture()

    def _issue_on_branches(
        self, launches: Sequence[Callable[[Any], None]], footprints: Sequence[Footprint]
    ) -> None:
        trunk, *others = self.branches
        start = trunk.record()
        done: list[Any] = []
        for stream in others:
            stream.wait_event(start)
        for launch, (branch, awaited) in zip(launches, assign_branches(footprints), strict=True):
            stream = self.branches[branch]
            for number in awaited:
                stream.wait_event(done[number])
            launch(stream)
            done.append(stream.record())

    def _end_capture(self) -> Any:
        """The graph, or None. CuPy's errors are `RuntimeError`s."""
        trunk, *others = self.branches
        with contextlib.suppress(RuntimeError):
            for stream in others:
                trunk.wait_event(stream.record())
        try:
            return trunk.end_capture()
        except RuntimeError:
            return None

    def check_indices(self, valid: Array, indices: Array, limit: int, message: str) -> None:
        raise_for_invalid(valid, indices, limit, message)

    def erf(self, array: Array) -> Array:
        return self._erf(array)

    @functools.cached_property
    def _erf(self) -> Any:
        return self.xp.ElementwiseKernel("T x", "T y", "y = erf(x)", "oarlock_erf")

    def resource(self, create: Callable[["GPUContext"], Resource]) -> Resource:
        """Calls `create(self)` once and keeps the result, such as a library's handles. Call under `lock`."""
        if create not in self._resources:
            self._resources[create] = create(self)
        resource: Resource = self._resources[create]
        return resource
