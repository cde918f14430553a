"""Binds a routine's kernels to the sizes of a run.

Launches that differ only in their buffers, as those of repeated layers do, share one grid or one plan of a
library.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from oarlock.graph.dtypes import DType
from oarlock.graph.ir.views import Buffer
from oarlock.graph.sizes import Size, SizeValues
from oarlock.kernels import arena
from oarlock.kernels.compiler import refuse_too_large
from oarlock.kernels.control import Repeat
from oarlock.kernels.gpu.branches import Span
from oarlock.kernels.gpu.calls import BoundKernel, bind_call, fallback_nest
from oarlock.kernels.gpu.generated_call import Stage, Stages
from oarlock.kernels.gpu.graphs import Moving
from oarlock.kernels.gpu.launches import FIRST_SLOT, Argument, Launch, Rows, SpanOf
from oarlock.kernels.gpu.loop_nest import Geometry, NestKernel
from oarlock.kernels.gpu.loops import Bound, BoundLoop, Slice, Unroller
from oarlock.kernels.gpu.routine import GPURoutine, Kernel
from oarlock.kernels.gpu.stack import SCRATCH


class Binding(NamedTuple):
    """Launches and memory for one set of input sizes. It holds no address.

    `items` has the same work as `launches`, but with its loops not yet unrolled.
    """

    items: list[Bound]
    launches: list[Launch]
    span_of: SpanOf
    arena_bytes: int
    results: list[tuple[tuple[int, ...], DType]]


# Stands for the form of the calls that run as their `fallback_nest`.
_AS_NEST = BoundKernel(lambda: None, 0)


class KernelBinder:
    """For one set of sizes. `values` has the offsets of the kernels' buffers, from a `Stack`.

    The caller holds the lock, since the order of the buffers and the libraries' handles serve one thread at a
    time.
    """

    def __init__(self, routine: GPURoutine, size: SizeValues, values: list[int]) -> None:
        self._routine, self._size, self._values = routine, size, values
        # None stands for a form with nothing to do.
        self._forms: dict[Hashable, BoundKernel | None] = {}

    def bind(self, kernels: Sequence[Kernel]) -> Binding:
        """Raises OverflowError for sizes that no machine has the memory for."""
        routine, size, values = self._routine, self._size, self._values
        results = [(size.of(shape), dtype) for shape, dtype in routine.memory.results]
        refuse_too_large(values[SCRATCH], results)

        def span_of(buffer: Buffer) -> Span:
            # A graph may serve other sizes, at which a buffer takes more of its owner's memory.
            base, position = routine.home(buffer)
            length = size(arena.bytes_of(routine.memory.owners.get(buffer, buffer)))
            return Span(base, values[position], values[position] + (length or 1))

        items = self._items(kernels)
        launches = Unroller(routine.context, routine.load, span_of, values[SCRATCH]).launches(items)
        scratch_bytes = max([each.scratch_bytes for each in launches], default=0)
        return Binding(items, launches, span_of, values[SCRATCH] + arena.aligned(scratch_bytes), results)

    def moving(self, base: int) -> Moving | None:
        """The feed or the result at that base, if it is one."""
        routine, slot = self._routine, base - FIRST_SLOT
        if base not in routine.control.words:
            return None
        return Moving(self._size(routine.slot_bytes[slot]), is_result=slot >= routine.input_count)

    def stages_of(self, kernel: Kernel) -> Stages | None:
        """Its launches at these sizes, or None unless it is generated code and has something to do."""
        form = None if isinstance(kernel.fused.call, Repeat) else self._form(kernel)
        return form.stages if form else None

    def _items(self, kernels: Sequence[Kernel]) -> list[Bound]:
        items, values = list[Bound](), self._values
        for kernel in kernels:
            number, fused = kernel.number, kernel.fused
            arguments = [(base, values[offset] + values[more]) for base, offset, more in kernel.arguments]
            if kernel.nest is None and isinstance(fused.call, Repeat):
                items.append(self._loop(kernel, fused.call, arguments))
            elif (form := self._form(kernel)) is _AS_NEST:
                items.append(self._launch_as_nest(kernel))
            elif form is not None:
                items.append(
                    Launch(number, fused, form.launch, arguments, form.scratch_bytes, form.needs_addresses)
                )
        return items

    def _loop(self, kernel: Kernel, loop: Repeat, starts: Sequence[Argument]) -> BoundLoop:
        # The count comes first, and then each slice's step and length.
        count, *sizes = (self._values[each] for each in kernel.form_sizes)
        slices = []
        for (buffer, whole), (base, start), step, length in zip(
            loop.slices.items(), starts, sizes[::2], sizes[1::2], strict=True
        ):
            rows = Rows(base, start + (count - 1) * step, -step) if loop.reverse else Rows(base, start, step)
            slices.append(Slice(self._routine.home(buffer)[0], rows, length, whole.buffer in loop.writes))
        # A body that never runs may have sizes that no library takes.
        body = self._items(kernel.body if count > 0 else ())
        return BoundLoop(kernel.number, kernel.fused, max(count, 0), slices, body)

    def _form(self, kernel: Kernel) -> BoundKernel | None:
        values = self._values
        if (key := (kernel.form, *[values[each] for each in kernel.form_sizes])) not in self._forms:
            self._forms[key] = self._bind_form(kernel)
        return self._forms[key]

    def _bind_form(self, example: Kernel) -> BoundKernel | None:
        routine, size = self._routine, self._size
        if example.nest is not None:
            geometry, function = example.nest.geometry(size), routine.functions[example.source]
            return geometry and _nest_form(example.source, function, geometry, example.windows)
        call = example.fused.call
        assert call is not None
        if not size(arena.bytes_of(call.result)):
            return None
        return bind_call(routine.context, routine.load, call, size) or _AS_NEST

    def _launch_as_nest(self, kernel: Kernel) -> Launch:
        routine, size, sizes = self._routine, self._size, [0]

        def position(each: Size) -> int:
            sizes.append(size(each))
            return len(sizes) - 1

        call = kernel.fused.call
        assert call is not None
        nest = NestKernel(fallback_nest(call, size), commits=False)
        arguments = [
            (base, self._values[offset] + sizes[more])
            for base, offset, more in routine.nest_arguments(nest, routine.control.first_check, position)
        ]
        geometry, (function,) = nest.geometry(size), routine.load([nest.source])
        assert geometry is not None
        form = _nest_form(nest.source, function, geometry, 1)
        return Launch(kernel.number, kernel.fused, form.launch, arguments, form.scratch_bytes)


def _nest_form(source: str, function: Any, geometry: Geometry, windows: int) -> BoundKernel:
    grid, block = (*geometry.grid, windows), geometry.block

    def run(stream: Any, *arguments: int) -> None:
        for numbers in geometry.launches:
            function(grid, block, arguments + numbers, stream=stream)

    stages = Stages([Stage(source, grid, block, each) for each in geometry.launches], geometry.scratch_bytes)
    return BoundKernel(run, geometry.scratch_bytes, stages=stages)
