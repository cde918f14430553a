"""A routine's launches for all sizes, and their binding to the sizes of a run.

Every argument of a launch is the sum of a *base*, which a run supplies, and two of the *values* that a bind
works out: a buffer's offset in the arena, and a size. Binding evaluates each distinct size once. Launches
that differ only in their buffers, as those of repeated layers do, share one grid or one plan of a library.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph.dtypes import DType
from oarlock.graph.ir.calls import Call
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.size_function import SizeFunction
from oarlock.graph.sizes import Size, SizeValues
from oarlock.kernels import arena
from oarlock.kernels.compiler import FusedKernel, MemoryPlan, SegmentInput, refuse_too_large
from oarlock.kernels.gpu.calls import BoundCall, bind_call, fallback_nest, needs_addresses
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.control_block import ControlBlock
from oarlock.kernels.gpu.loop_nest import Geometry, NestKernel

# Queues work on a stream, given the bases. These are each slot's address, with the arena as the last slot,
# then for each slot the control block's word to add to that address or else 0, and then a 0.
Issue: TypeAlias = Callable[[Any, list[int]], None]
# The position of a base, and of two values.
_Argument: TypeAlias = tuple[int, int, int]
_NO_BASE = -1
# The first values are a 0 and the offset of the scratch memory, which lies above the arena's buffers.
_ZERO, _SCRATCH = 0, 1


class Launch(NamedTuple):
    kernel: FusedKernel
    issue: Issue
    scratch_bytes: int = 0
    # Only generated kernels can follow a word of the control block.
    needs_addresses: bool = False


class Binding(NamedTuple):
    """A routine's launches and memory for one set of input sizes. It holds no address."""

    launches: list[Launch]
    values: list[int]
    arena_bytes: int
    results: list[tuple[tuple[int, ...], DType]]


class _Kernel(NamedTuple):
    """`form` is equal for kernels that differ only in their buffers. A call has no `nest` or `function`."""

    fused: FusedKernel
    form: int
    arguments: list[_Argument]
    nest: NestKernel | None = None
    function: Any = None


class GPURoutine:
    def __init__(
        self,
        context: GPUContext,
        load: Callable[[Sequence[str]], list[Any]],
        kernels: Sequence[FusedKernel],
        inputs: Sequence[SegmentInput],
        memory: MemoryPlan,
    ) -> None:
        self.context, self.load, self._memory = context, load, memory
        self.input_count, self.arena_slot = len(inputs), len(inputs) + len(memory.results)
        checks = [check for kernel in kernels if kernel.nest for check in kernel.nest.checks]
        self.control = ControlBlock(context, inputs, len(memory.results), checks)
        buffers = [buffer for born, _ in memory.lifetimes for buffer in born]
        # The positions among the values of each buffer's offset, and of each distinct size.
        self._offsets = {buffer: number for number, buffer in enumerate(buffers, _SCRATCH + 1)}
        self._first_size, self._sizes = _SCRATCH + 1 + len(buffers), dict[Size, int]()
        self._lengths = {buffer: self._position(arena.bytes_of(buffer)) for buffer in buffers}
        self._kernels = self._compile(kernels)
        self._evaluate = SizeFunction(list(self._sizes))
        # Positions among the values: a buffer's offset, its length, and the offset of one above it.
        self._order: list[tuple[int, int, int]] = []
        self._most_bytes_in_order = -1

    def _position(self, size: Size) -> int:
        return self._sizes.setdefault(size, self._first_size + len(self._sizes))

    def _home(self, buffer: Buffer) -> tuple[int, int]:
        """The buffer's slot, and the position of its offset."""
        owner = self._memory.owners.get(buffer, buffer)
        if owner in self._memory.slots:
            return self._memory.slots[owner], _ZERO
        return self.arena_slot, self._offsets[owner]

    def locate(self, buffer: Buffer, binding: Binding) -> tuple[int, int]:
        """The buffer's slot, and its offset in bytes."""
        slot, position = self._home(buffer)
        return slot, binding.values[position]

    def _compile(self, kernels: Sequence[FusedKernel]) -> list[_Kernel]:
        nests = {kernel: NestKernel(kernel.nest, kernel.commits) for kernel in kernels if kernel.nest}
        functions = dict(zip(nests, self.load([nest.source for nest in nests.values()]), strict=True))
        forms: dict[Hashable, int] = {}
        compiled, first_check = [], self.control.first_check
        for kernel in kernels:
            if nest := nests.get(kernel):
                form = forms.setdefault((nest.source, nest.nest.shape), len(forms))
                arguments = self._nest_arguments(nest, first_check, self._position)
                compiled.append(_Kernel(kernel, form, arguments, nest, functions[kernel]))
                first_check += len(nest.nest.checks)
            elif call := kernel.call:
                form = forms.setdefault(_without_buffers(call), len(forms))
                compiled.append(_Kernel(kernel, form, self._call_arguments(call)))
        return compiled

    def _word(self, slot: int) -> _Argument:
        return self.arena_slot + 1 + slot, _ZERO, _ZERO

    def _call_arguments(self, call: Call) -> list[_Argument]:
        arguments = []
        for each in (*call.operands, call.result.whole()):
            slot, start = self._home(each.buffer)
            if not needs_addresses(call):
                arguments.append(self._word(slot))
            arguments.append((slot, start, self._position(each.offset * each.dtype.itemsize)))
        return [*arguments, (self.arena_slot, _SCRATCH, _ZERO)]

    def _nest_arguments(
        self, nest: NestKernel, first_check: int, position: Callable[[Size], int]
    ) -> list[_Argument]:
        numbers = {
            "control": self.control.address,
            "counters": self.control.counters,
            "first_check": first_check,
        }
        arguments: list[_Argument] = []
        for _, kind, detail in nest.parameters:
            if kind in ("word", "offset"):
                assert isinstance(detail, int)
                buffer, _, offset = nest.nest.accesses[detail]
                assert buffer is not None
                slot, start = self._home(buffer)
                if kind == "word":
                    arguments.append(self._word(slot))
                else:
                    arguments.append((slot, start, position(offset * buffer.dtype.itemsize)))
            elif kind == "scratch":
                arguments.append((self.arena_slot, _SCRATCH, _ZERO))
            else:
                arguments.append((_NO_BASE, _ZERO, position(numbers.get(kind, detail))))
        return arguments

    def bind(self, size: SizeValues) -> Binding:
        """Raises OverflowError for sizes that no machine has the memory for."""
        sizes = [0] * self._first_size + list(self._evaluate(size))
        results = [(size.of(shape), dtype) for shape, dtype in self._memory.results]
        binders: dict[int, Callable[[_Kernel], Launch] | None] = {}
        launches = []
        # The order of the buffers, and the libraries' handles, serve one thread at a time.
        with self.context.lock:
            values = self._stack(sizes, size)
            refuse_too_large(values[_SCRATCH], results)
            for kernel in self._kernels:
                if kernel.form not in binders:
                    binders[kernel.form] = self._bind_form(kernel, size, values)
                if binder := binders[kernel.form]:
                    launches.append(binder(kernel))
        scratch_bytes = max([each.scratch_bytes for each in launches], default=0)
        return Binding(launches, values, values[_SCRATCH] + arena.aligned(scratch_bytes), results)

    def _stack(self, sizes: list[int], size: SizeValues) -> list[int]:
        """Returns the values, with the offsets filled in."""
        values = _stacked(sizes, self._order)
        if values[_SCRATCH] <= self._most_bytes_in_order:
            return values
        pairs, self._most_bytes_in_order = arena.stacking_for(self._memory.lifetimes, size)
        self._order = [
            (self._offsets[below], self._lengths[below], self._offsets[above] if above else _SCRATCH)
            for below, above in pairs
        ]
        return _stacked(sizes, self._order)

    def _bind_form(
        self, example: _Kernel, size: SizeValues, values: list[int]
    ) -> Callable[[_Kernel], Launch] | None:
        """What makes the launch of each kernel of this form. None if they have nothing to do."""
        if example.nest is not None:
            geometry = example.nest.geometry(size)
            return geometry and functools.partial(_nest_launch, geometry, values)
        call = example.fused.call
        assert call is not None
        if not size(arena.bytes_of(call.result)):
            return None
        if bound := bind_call(self.context, self.load, call, size):
            return functools.partial(_call_launch, bound, values)
        return functools.partial(self._launch_as_nest, size, values)

    def _launch_as_nest(self, size: SizeValues, values: list[int], kernel: _Kernel) -> Launch:
        def position(each: Size) -> int:
            values.append(size(each))
            return len(values) - 1

        call = kernel.fused.call
        assert call is not None
        nest = NestKernel(fallback_nest(call, size), kernel.fused.commits)
        arguments = self._nest_arguments(nest, self.control.first_check, position)
        geometry, (function,) = nest.geometry(size), self.load([nest.source])
        assert geometry is not None
        return _nest_launch(geometry, values, kernel._replace(arguments=arguments, function=function))


def _without_buffers(call: Call) -> Hashable:
    def described(item: object) -> object:
        if isinstance(item, Buffer):
            item = item.whole()
        if type(item) is tuple:
            return tuple(map(described, item))
        return (item.dtype, item.shape, item.strides) if isinstance(item, Strided) else item

    return type(call), *(described(getattr(call, field.name)) for field in dataclasses.fields(call))


def _stacked(sizes: list[int], order: Sequence[tuple[int, int, int]]) -> list[int]:
    values = sizes.copy()
    for below, length, above in order:
        values[above] = max(values[above], values[below] + arena.aligned(values[length] or 1))
    return values


def _nest_launch(geometry: Geometry, values: list[int], kernel: _Kernel) -> Launch:
    def issue(stream: Any, bases: list[int]) -> None:
        arguments = [bases[base] + values[offset] + values[size] for base, offset, size in kernel.arguments]
        kernel.function(geometry.grid, geometry.block, tuple(arguments), stream=stream)

    return Launch(kernel.fused, issue, geometry.scratch_bytes)


def _call_launch(bound: BoundCall, values: list[int], kernel: _Kernel) -> Launch:
    def issue(stream: Any, bases: list[int]) -> None:
        bound.launch(
            stream, *[bases[base] + values[offset] + values[size] for base, offset, size in kernel.arguments]
        )

    return Launch(kernel.fused, issue, bound.scratch_bytes, needs_addresses(kernel.fused.call))
