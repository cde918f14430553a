"""A bound segment on the GPU: its launches, run once as they are and then replayed as a CUDA graph.

A graph freezes its pointers. The arena and the state rarely move, so a graph is kept for each set of their
addresses. Feeds and results move with every run, so kernels find them through the control block, which
also carries host scalars and the error slot. The libraries need real addresses: what they touch is staged
in the arena if it is small, and otherwise the call stays outside the graph.
"""

import functools
import itertools
import math
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from oarlock.graph.ir.calls import Call, Conv, Matmul
from oarlock.graph.ir.views import Buffer
from oarlock.graph.sizes import Size, SizeValues
from oarlock.graph.support.caches import remember
from oarlock.graph.support.interrupts import uninterrupted
from oarlock.kernels.compiler import ARENA, Binding, FusedKernel, Location, LoopNest, SegmentInput
from oarlock.kernels.context import Array
from oarlock.kernels.gpu.branches import Footprint, Span
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.cublas import CublasMatmul
from oarlock.kernels.gpu.cudnn import CudnnConv
from oarlock.kernels.gpu.fallbacks import convolution_nest, matmul_nest
from oarlock.kernels.gpu.libraries import Unsupported
from oarlock.kernels.gpu.loop_nest import ENOUGH_BLOCKS, NAME, NestKernel

_WORD = 8
_ALIGNMENT = 256
# Copying this much takes about as long as launching a library call from Python.
_MOST_STAGED_BYTES = 4 * 2**20
_MOST_GRAPHS = 4
# Each executable numbers its checks from its own start, so that a number tells which one failed.
_check_numbers = itertools.count(2**24, 2**24)
_COPY = f"""extern "C" __global__ void {NAME}(i64 to_word, i64 to, i64 from_word, i64 from, i64 size) {{
    const i64 at = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * 16;
    const int count = size - at < 16 ? size - at : 16;
    if (count <= 0) return;
    auto bytes = load<16>(locate<char>(from_word, from) + at, 1, count);
    store(locate<char>(to_word, to) + at, 1, count, bytes);
}}
"""


class _Implementation(NamedTuple):
    """How to bind a type of call in its library, and the loop nest for sizes that the library refuses."""

    bind: Callable[[GPUContext, Any, SizeValues], CublasMatmul | CudnnConv]
    as_nest: Callable[[Any, SizeValues], LoopNest]


_IMPLEMENTATIONS: dict[type[Call], _Implementation] = {
    Matmul: _Implementation(CublasMatmul, matmul_nest),
    Conv: _Implementation(CudnnConv, convolution_nest),
}


class _Issue(Protocol):
    def __call__(self, stream: Any, addresses: list[int]) -> None:
        """Queues work. `addresses` has each slot's, with the arena's last."""


class CompiledKernel(NamedTuple):
    kernel: FusedKernel
    nest: NestKernel | None
    function: Any


class _Launch(NamedTuple):
    kernel: FusedKernel
    issue: _Issue
    footprint: Footprint
    can_capture: bool = True


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class GPUExecutable:
    def __init__(
        self,
        context: GPUContext,
        load: Callable[[Sequence[str]], list[Any]],
        compiled: Sequence[CompiledKernel],
        inputs: Sequence[SegmentInput],
        binding: Binding,
    ) -> None:
        self._context, self._load, self._compiled, self._binding = context, load, compiled, binding
        self._scalars = [slot for slot, each in enumerate(inputs) if each.is_host_scalar]
        self._state = [slot for slot, each in enumerate(inputs) if each.is_state and not each.is_host_scalar]
        slots = range(len(inputs) + len(binding.results))
        self._moving = [slot for slot in slots if slot not in self._scalars and slot not in self._state]
        self._input_count = len(inputs)
        # The error slot's address, the moving addresses, the scalars, the counters of split reductions.
        self._words = {slot: index * _WORD for index, slot in enumerate([*self._moving, *self._scalars], 1)}
        self._counters = (len(self._words) + 1) * _WORD
        self._control = context.xp.zeros(self._counters + 4 * ENOUGH_BLOCKS, "uint8")
        self._control_address = self._control.data.ptr
        self._sent: list[int] = []
        self._checks = [check for each in compiled if each.nest for check in each.nest.nest.checks]
        self._first_check = next(_check_numbers)
        with context.lock:  # The libraries' handles serve one thread at a time.
            self._bind()

    def _bind(self) -> None:
        """Fixes the launches. A change of `allow_tf32` repeats this, since library calls depend on it."""
        self._allows_tf32, self._arena_bytes = self._context.allow_tf32, self._binding.arena_bytes
        self._graphs: dict[tuple[int, ...], list[_Issue] | None] = {}
        self._staged: dict[int, int] = {}
        before, after = self._stage_library_buffers()
        self._scratch, first_check = self._arena_bytes, self._first_check
        launches: list[_Launch | None] = []
        for each in self._compiled:
            if each.nest is not None:
                launches.append(self._bind_nest(each, each.nest, first_check))
                first_check += len(each.nest.nest.checks)
            elif each.kernel.call is not None:
                launches.append(self._bind_call(each.kernel, each.kernel.call))
        self._launches = [*before, *filter(None, launches), *after]

    def _bytes(self, buffer: Buffer) -> int:
        return math.prod(self._binding.size.of(buffer.shape)) * buffer.dtype.itemsize

    def _stage_library_buffers(self) -> tuple[list[_Launch], list[_Launch]]:
        before: list[_Launch] = []
        after: list[_Launch] = []
        for kernel, _, _ in self._compiled:
            for buffer in (*kernel.reads, *kernel.writes) if kernel.call else ():
                slot, size = self._binding.locations[buffer].slot, self._bytes(buffer)
                if slot >= self._input_count:
                    # The buffer may be only the front of the result that it lives in.
                    shape, dtype = self._binding.results[slot - self._input_count]
                    size = math.prod(shape) * dtype.itemsize
                if slot in self._moving and slot not in self._staged and 0 < size <= _MOST_STAGED_BYTES:
                    self._staged[slot] = self._arena_bytes
                    self._arena_bytes += _aligned(size)
                    ends = [Location(ARENA, self._staged[slot]), Location(slot, 0)]
                    is_input = slot < self._input_count
                    ends = ends if is_input else ends[::-1]
                    copy = functools.partial(self._copy, self._load([_COPY])[0], ends, size)
                    target, source = (Span(slot, start, start + size) for slot, start in ends)
                    launch = _Launch(FusedKernel(["stage"], None, None), copy, Footprint([source], [target]))
                    (before if is_input else after).append(launch)
        return before, after

    def _copy(
        self, function: Any, ends: list[Location], size: int, stream: Any, addresses: list[int]
    ) -> None:
        words = [word for end in ends for word in self._resolved(end, addresses)]
        function((-(-size // (16 * 256)),), (256,), (*words, size), stream=stream)

    def _locate(self, buffer: Buffer, offset: Size = 0) -> Location:
        slot, start = self._binding.locate(buffer, offset)
        return Location(ARENA, self._staged[slot] + start) if slot in self._staged else Location(slot, start)

    def _resolved(self, location: Location, addresses: list[int]) -> tuple[int, int]:
        """The word and the offset that the prelude's `locate` takes."""
        slot, offset = location
        if slot not in self._words:
            return 0, addresses[slot] + offset
        word = self._control_address + self._words[slot]
        return (0, word) if slot in self._scalars else (word, offset)

    def _footprint(self, kernel: FusedKernel, scratch_bytes: int = 0) -> Footprint:
        """The memory that a kernel reads and writes. Also reserves its scratch, which all launches share."""
        self._arena_bytes = max(self._arena_bytes, self._scratch + _aligned(scratch_bytes))

        def span(buffer: Buffer) -> Span:
            slot, start = self._locate(buffer)
            return Span(slot, start, start + self._bytes(buffer))

        writes = [*map(span, kernel.writes), *[Span("scratch")] * bool(scratch_bytes)]
        has_checks = bool(kernel.nest and kernel.nest.checks)
        return Footprint([*map(span, kernel.reads)], writes, has_checks, kernel.commits)

    def _bind_nest(self, compiled: CompiledKernel, nest: NestKernel, first_check: int) -> _Launch | None:
        size = self._binding.size
        if (geometry := nest.geometry(size)) is None:
            return None
        locations = [buffer and self._locate(buffer, offset) for buffer, _, offset in nest.nest.accesses]

        def issue(stream: Any, addresses: list[int]) -> None:
            fixed = {
                "control": self._control_address,
                "first_check": first_check,
                "scratch": addresses[ARENA] + self._scratch,
                "counters": self._control_address + self._counters,
            }
            places = [self._resolved(each, addresses) if each else (0, 0) for each in locations]
            arguments = [
                fixed[kind]
                if kind in fixed
                else size(detail)
                if kind == "size"
                else places[size(detail)][kind == "offset"]
                for _, kind, detail in nest.parameters
            ]
            compiled.function(geometry.grid, geometry.block, tuple(arguments), stream=stream)

        return _Launch(compiled.kernel, issue, self._footprint(compiled.kernel, geometry.scratch_bytes))

    def _bind_call(self, kernel: FusedKernel, call: Call) -> _Launch | None:
        size, result_bytes = self._binding.size, self._bytes(call.result)
        if not result_bytes:
            return None
        locations = [
            *(self._locate(each.buffer, each.offset) for each in call.operands),
            self._locate(call.result),
        ]
        if any(0 in size.of(each.shape) for each in call.operands):
            # The sums are empty, which the libraries refuse, so the result is set to zero.
            clear, (slot, offset) = self._context.xp.cuda.runtime.memsetAsync, locations[-1]
            return _Launch(
                kernel,
                lambda stream, addresses: clear(addresses[slot] + offset, 0, result_bytes, stream.ptr),
                self._footprint(kernel),
                slot not in self._moving,
            )
        bind_in_library, as_nest = _IMPLEMENTATIONS[type(call)]
        try:
            routine = bind_in_library(self._context, call, size)
        except Unsupported:
            nest = NestKernel(as_nest(call, size), kernel.commits)
            (function,) = self._load([nest.source])
            return self._bind_nest(CompiledKernel(kernel, nest, function), nest, self._first_check)

        def issue(stream: Any, addresses: list[int]) -> None:
            first, second, result = (addresses[slot] + offset for slot, offset in locations)
            routine.launch(stream, first, second, result, addresses[ARENA] + self._scratch)

        footprint = self._footprint(kernel, routine.scratch_bytes)
        return _Launch(kernel, issue, footprint, not any(slot in self._moving for slot, _ in locations))

    def _update_control_block(self, arrays: list[Array]) -> list[int]:
        """Brings the control block up to date, and returns each slot's address. The caller holds the lock."""
        context = self._context
        if context.allow_tf32 != self._allows_tf32:
            self._bind()
        words = [context.errors.address_for_launch(self._first_check, self._checks)]
        scalars = [int.from_bytes(arrays[slot].tobytes(), "little", signed=True) for slot in self._scalars]
        for slot in self._scalars:
            arrays[slot] = self._control
        addresses = [each.data.ptr for each in arrays]
        addresses.append(context.arena(self._arena_bytes))
        words += [addresses[slot] for slot in self._moving]
        words += scalars
        if words != self._sent:
            context.send_words(self._control_address, array("q", words))
            self._sent = words
        return addresses

    def _results(self) -> list[Array]:
        try:
            # The executor has activated the context, and this is a microsecond quicker than asking it.
            empty = self._context.xp.ndarray
            return [empty(shape, dtype) for shape, dtype in self._binding.results]
        except MemoryError:
            return [self._context.allocate(shape, dtype) for shape, dtype in self._binding.results]

    def run(self, inputs: list[Array]) -> list[Array]:
        context, results = self._context, self._results()
        with context.lock:
            addresses = self._update_control_block(inputs + results)
            frozen = (addresses[ARENA], *[addresses[slot] for slot in self._state])
            if frozen not in self._graphs:
                # What runs only once, as a startup program does, is not worth capturing.
                pieces = remember(self._graphs, frozen, None, _MOST_GRAPHS)
            elif (pieces := self._graphs[frozen]) is None:
                pieces = self._graphs[frozen] = self._capture(addresses)
            if pieces is None:
                with uninterrupted():
                    for launch in self._launches:
                        launch.issue(context.stream, addresses)
                return results
            # All state writes are in the last piece, so an interrupt comes before or after them.
            for issue in pieces:
                issue(context.stream, addresses)
        return results

    def _capture(self, addresses: list[int]) -> list[_Issue] | None:
        """Captures the launches. If a capture is invalidated, returns None; the next run retries."""
        pieces: list[_Issue] = []
        for can_capture, group in itertools.groupby(self._launches, lambda launch: launch.can_capture):
            launches = list(group)
            if can_capture:
                issues = [functools.partial(launch.issue, addresses=addresses) for launch in launches]
                graph = self._context.capture(issues, [launch.footprint for launch in launches])
                if graph is None:
                    return None
                pieces.append(functools.partial(_replay, graph))
            else:
                pieces += [launch.issue for launch in launches]
        return pieces

    def run_observed(
        self, inputs: list[Array], observe: Callable[[FusedKernel], AbstractContextManager[Any]]
    ) -> list[Array]:
        results = self._results()
        with self._context.lock:
            addresses = self._update_control_block(inputs + results)
            for launch in self._launches:
                with observe(launch.kernel):
                    launch.issue(self._context.stream, addresses)
        return results


def _replay(graph: Any, stream: Any, addresses: list[int]) -> None:
    graph.launch(stream)
