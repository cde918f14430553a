"""A routine's launches for all sizes, and their binding to the sizes of a run.

A bind works out a list of *values*: each buffer's offset in the arena, and each distinct size. Every argument
of a launch is a base (see `launches.py`) and the sum of two of those. Launches that differ only in their
buffers, as those of repeated layers do, share one grid or one plan of a library.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph.dtypes import DType
from oarlock.graph.ir.calls import Call
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.size_function import SizeFunction
from oarlock.graph.sizes import Size, SizeValues, SymbolicSize
from oarlock.kernels import arena
from oarlock.kernels.compiler import FusedKernel, MemoryPlan, SegmentInput, refuse_too_large
from oarlock.kernels.control import Repeat, all_kernels
from oarlock.kernels.gpu import undo
from oarlock.kernels.gpu.branches import Span
from oarlock.kernels.gpu.calls import bind_call, fallback_nest, needs_addresses
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.control_block import ControlBlock
from oarlock.kernels.gpu.generated_call import Stage, Stages
from oarlock.kernels.gpu.graphs import Moving
from oarlock.kernels.gpu.launches import ARENA, FIRST_SLOT, NO_BASE, Launch, Load, Rows, SpanOf
from oarlock.kernels.gpu.loop_nest import Geometry, NestKernel
from oarlock.kernels.gpu.loops import Bound, BoundLoop, Slice, Unroller

# A base, and the positions of two values.
Argument: TypeAlias = tuple[int, int, int]
# The first values are a 0 and the offset of the scratch memory, which lies above the arena's buffers.
_ZERO, _SCRATCH = 0, 1


class Binding(NamedTuple):
    """Launches and memory for one set of input sizes. It holds no address.

    `items` has the same work as `launches`, but with its loops not yet unrolled.
    """

    items: list[Bound]
    launches: list[Launch]
    span_of: SpanOf
    arena_bytes: int
    results: list[tuple[tuple[int, ...], DType]]


class Kernel(NamedTuple):
    """A loop nest, a batch of `windows` undo nests, a call, or a loop with a `body`.

    Kernels of one `form` differ only in their buffers if the values at their `form_sizes` are equal.
    """

    number: int
    fused: FusedKernel
    arguments: list[Argument]
    # The positions of all the sizes that it depends on, with the lengths of its buffers in the arena.
    sizes: frozenset[int]
    form: int = -1
    form_sizes: Sequence[int] = ()
    nest: NestKernel | None = None
    source: str = ""
    windows: int = 1
    body: Sequence["Kernel"] = ()


class Stack:
    """The order of some buffers in the arena, which gives their offsets for any sizes."""

    def __init__(
        self, lifetimes: arena.Lifetimes, offsets: dict[Buffer, int], lengths: dict[Buffer, int]
    ) -> None:
        self._lifetimes, self._offsets, self._lengths = lifetimes, offsets, lengths
        # Those of the values that it fills in.
        self.positions = (_SCRATCH, *offsets.values())
        # Positions among the values: a buffer's offset, its length, and the offset of one above it.
        self._order: list[tuple[int, int, int]] = []
        self._most_bytes_in_order = -1

    def of_those(self, has_length: Callable[[int], bool]) -> "Stack":
        """A stack of the buffers whose lengths have the chosen positions."""
        offsets = {each: at for each, at in self._offsets.items() if has_length(self._lengths[each])}
        lifetimes = [
            ([each for each in born if each in offsets], [each for each in dead if each in offsets])
            for born, dead in self._lifetimes
        ]
        return Stack(lifetimes, offsets, self._lengths)

    def fill_in(self, values: list[int], size: SizeValues, bottom: int) -> None:
        """Stacks the buffers from the offset `bottom` up, and puts the scratch memory above them."""
        self._stack(values, bottom)
        if values[_SCRATCH] - bottom > self._most_bytes_in_order:
            pairs, self._most_bytes_in_order = arena.stacking_for(self._lifetimes, size)
            self._order = [
                (self._offsets[below], self._lengths[below], self._offsets[above] if above else _SCRATCH)
                for below, above in pairs
            ]
            self._stack(values, bottom)

    def _stack(self, values: list[int], bottom: int) -> None:
        for position in self.positions:
            values[position] = bottom
        for below, length, above in self._order:
            if (end := values[below] + arena.aligned(values[length] or 1)) > values[above]:
                values[above] = end


class _Form(NamedTuple):
    """What the kernels of one form share. `run` takes a kernel's arguments."""

    run: Callable[..., None]
    scratch_bytes: int
    needs_addresses: bool = False
    stages: Stages | None = None


class Forms(dict[Hashable, _Form | None]):
    """The forms that have been bound for one set of sizes. None stands for one with nothing to do."""


class GPURoutine:
    def __init__(
        self,
        context: GPUContext,
        load: Load,
        kernels: Sequence[FusedKernel],
        inputs: Sequence[SegmentInput],
        memory: MemoryPlan,
    ) -> None:
        self.context, self.load, self._memory = context, load, memory
        everything = list(all_kernels(kernels))
        checks = [check for kernel in everything if kernel.nest for check in kernel.nest.checks]
        self.control = ControlBlock(context, inputs, len(memory.results), checks)
        self._input_bytes = {
            slot: arena.bytes_of(each) for each, slot in memory.slots.items() if slot < len(inputs)
        }
        # A loop's slices have bases too, which each iteration replaces.
        slices = [
            each for kernel in everything if isinstance(kernel.call, Repeat) for each in kernel.call.slices
        ]
        self._bases = {buffer: FIRST_SLOT + slot for buffer, slot in memory.slots.items()}
        self._bases |= {each: base for base, each in enumerate(slices, FIRST_SLOT + len(memory.slots))}
        buffers = [buffer for born, _ in memory.lifetimes for buffer in born]
        # The positions among the values of each buffer's offset, and of each distinct size.
        self._offsets = {buffer: number for number, buffer in enumerate(buffers, _SCRATCH + 1)}
        self.first_size, self._sizes = _SCRATCH + 1 + len(buffers), dict[Size, int]()
        self._lengths = {buffer: self._position(arena.bytes_of(buffer)) for buffer in buffers}
        self.stack = Stack(memory.lifetimes, self._offsets, self._lengths)
        self._forms: dict[Hashable, int] = {}
        self._first_checks, first_check = dict[FusedKernel, int](), self.control.first_check
        for kernel in everything:
            self._first_checks[kernel] = first_check
            first_check += len(kernel.nest.checks) if kernel.nest else 0
        self.kernels = [
            self._compile(number, each, each.commits)
            for number, each in enumerate(kernels)
            if not each.undoes
        ]
        self.kernels += self._compile_undos(kernels)
        sources = list(dict.fromkeys(_sources(self.kernels)))
        self._functions = dict(zip(sources, load(sources), strict=True))
        self._evaluate = SizeFunction(list(self._sizes))

    def _position(self, size: Size) -> int:
        return self._sizes.setdefault(size, self.first_size + len(self._sizes))

    def _home(self, buffer: Buffer) -> tuple[int, int]:
        """The buffer's base, and the position of its offset."""
        owner = self._memory.owners.get(buffer, buffer)
        return (self._bases[owner], _ZERO) if owner in self._bases else (ARENA, self._offsets[owner])

    def _kernel(
        self,
        number: int,
        fused: FusedKernel,
        arguments: list[Argument],
        form: Hashable,
        form_sizes: Iterable[Size],
        **rest: Any,
    ) -> Kernel:
        owners = (self._memory.owners.get(each, each) for each in (*fused.reads, *fused.writes))
        positions = [self._position(each) for each in form_sizes]
        sizes = {*positions, *(size for _, _, size in arguments)}
        sizes.update(self._lengths[each] for each in owners if each in self._lengths)
        sizes.update(*(each.sizes for each in rest.get("body", ())))
        form_number = self._forms.setdefault(form, len(self._forms))
        return Kernel(number, fused, arguments, frozenset(sizes), form_number, positions, **rest)

    def _compile(self, number: int, kernel: FusedKernel, commits: bool) -> Kernel:
        if kernel.nest is not None:
            nest = NestKernel(kernel.nest, commits)
            arguments = self._nest_arguments(nest, self._first_checks[kernel], self._position)
            return self._kernel(
                number, kernel, arguments, nest.source, kernel.nest.shape, nest=nest, source=nest.source
            )
        call = kernel.call
        assert call is not None
        if isinstance(call, Repeat):
            assert call.condition is None
            # What a body updates in place is the loop's own, and no state.
            body = [self._compile(number, each, commits=False) for each in call.bodies[0].kernels]
            sizes = [call.count]
            for buffer, whole in call.slices.items():
                sizes += [whole.strides[0] * whole.dtype.itemsize, arena.bytes_of(buffer)]
            arguments = [self._address(whole) for whole in call.slices.values()]
            return self._kernel(number, kernel, arguments, Repeat, sizes, body=body)
        return self._kernel(number, kernel, self._call_arguments(call), *_form_of(call))

    def _compile_undos(self, kernels: Sequence[FusedKernel]) -> Iterable[Kernel]:
        numbers = {kernel: number for number, kernel in enumerate(kernels)}
        nests = {each: NestKernel(each.nest, False) for each in kernels if each.undoes and each.nest}
        for number, batch in enumerate(undo.batches(nests, lambda each: self._home(each)[0]), len(kernels)):
            arguments = [self._number(undo.IF_FAILED), self._number(self.control.address)]
            # Like a commit, it must come after every check.
            fused = FusedKernel(["undo"], None, None, commits=True, undoes=batch[0].undoes)
            for each in batch:
                assert each.undoes is not None
                arguments.append(self._number(numbers[each.undoes]))
                arguments += self._nest_arguments(nests[each], self._first_checks[each], self._position)
                fused.reads += each.reads
                fused.writes += each.writes
            nest = nests[batch[0]]
            source = undo.batch_source(nest, len(batch))
            yield self._kernel(
                number,
                fused,
                arguments,
                source,
                nest.nest.shape,
                nest=nest,
                source=source,
                windows=len(batch),
            )

    def _number(self, size: Size) -> Argument:
        return NO_BASE, _ZERO, self._position(size)

    def _address(self, view: Strided) -> Argument:
        return *self._home(view.buffer), self._position(view.offset * view.dtype.itemsize)

    def _call_arguments(self, call: Call) -> list[Argument]:
        arguments = []
        for address in map(self._address, (*call.operands, call.result.whole())):
            arguments += [address] if needs_addresses(call) else [(-address[0], _ZERO, _ZERO), address]
        return [*arguments, (ARENA, _SCRATCH, _ZERO)]

    def _nest_arguments(
        self, nest: NestKernel, first_check: int, position: Callable[[Size], int]
    ) -> list[Argument]:
        numbers = {
            "control": self.control.address,
            "counters": self.control.counters,
            "first_check": first_check,
        }
        arguments: list[Argument] = []
        for _, kind, detail in nest.parameters:
            if kind in ("word", "offset"):
                assert isinstance(detail, int)
                buffer, _, offset = nest.nest.accesses[detail]
                assert buffer is not None
                base, start = self._home(buffer)
                if kind == "word":
                    arguments.append((-base, _ZERO, _ZERO))
                else:
                    arguments.append((base, start, position(offset * buffer.dtype.itemsize)))
            elif kind == "scratch":
                arguments.append((ARENA, _SCRATCH, _ZERO))
            else:
                arguments.append((NO_BASE, _ZERO, position(numbers.get(kind, detail))))
        return arguments

    def evaluate(self, size: SizeValues) -> list[int]:
        """The values, with every offset still 0."""
        return [0] * self.first_size + list(self._evaluate(size))

    def moving(self, size: SizeValues, binding: Binding, base: int) -> Moving | None:
        """The feed or the result at that base, if it is one."""
        if base not in self.control.words:
            return None
        if (slot := base - FIRST_SLOT) in self._input_bytes:
            return Moving(size(self._input_bytes[slot]), is_result=False)
        shape, dtype = binding.results[slot - len(self._input_bytes)]
        return Moving(math.prod(shape) * dtype.itemsize, is_result=True)

    def bind(self, size: SizeValues, values: list[int], kernels: Sequence[Kernel], forms: Forms) -> Binding:
        """`values` has the offsets of the kernels' buffers, from a `Stack`.

        The caller holds the lock, since the order of the buffers and the libraries' handles serve one thread
        at a time. Raises OverflowError for sizes that no machine has the memory for.
        """
        results = [(size.of(shape), dtype) for shape, dtype in self._memory.results]
        refuse_too_large(values[_SCRATCH], results)

        def span_of(buffer: Buffer) -> Span:
            base, position = self._home(buffer)
            return Span(base, values[position], values[position] + (size(arena.bytes_of(buffer)) or 1))

        items = self._bind_kernels(kernels, size, values, forms)
        launches = Unroller(self.context, self.load, span_of, values[_SCRATCH]).launches(items)
        scratch_bytes = max([each.scratch_bytes for each in launches], default=0)
        return Binding(items, launches, span_of, values[_SCRATCH] + arena.aligned(scratch_bytes), results)

    def _bind_kernels(
        self,
        kernels: Sequence[Kernel],
        size: SizeValues,
        values: list[int],
        forms: Forms,
    ) -> list[Bound]:
        items: list[Bound] = []
        for kernel in kernels:
            number, fused = kernel.number, kernel.fused
            arguments = [(base, values[offset] + values[more]) for base, offset, more in kernel.arguments]
            if kernel.nest is None and isinstance(fused.call, Repeat):
                sizes = [values[each] for each in kernel.form_sizes]
                # A body that never runs may have sizes that no library takes.
                body = self._bind_kernels(kernel.body if sizes[0] > 0 else (), size, values, forms)
                slices = self._slices(fused.call, arguments, sizes)
                items.append(BoundLoop(number, fused, max(sizes[0], 0), slices, body))
            elif (form := self._form(kernel, size, values, forms)) is _AS_NEST:
                items.append(self._launch_as_nest(kernel, size, values))
            elif form is not None:
                items.append(
                    Launch(number, fused, form.run, arguments, form.scratch_bytes, form.needs_addresses)
                )
        return items

    def _slices(self, loop: Repeat, starts: Sequence[tuple[int, int]], sizes: Sequence[int]) -> list[Slice]:
        """`sizes` are the loop's count, and then each slice's step and length."""
        slices = []
        for (buffer, whole), (base, start), step, length in zip(
            loop.slices.items(), starts, sizes[1::2], sizes[2::2], strict=True
        ):
            rows = (
                Rows(base, start + (sizes[0] - 1) * step, -step) if loop.reverse else Rows(base, start, step)
            )
            slices.append(Slice(self._bases[buffer], rows, length, whole.buffer in loop.writes))
        return slices

    def stages_of(self, kernel: Kernel, size: SizeValues, values: list[int], forms: Forms) -> Stages | None:
        """Its launches at these sizes, or None unless it is generated code and has something to do."""
        form = None if isinstance(kernel.fused.call, Repeat) else self._form(kernel, size, values, forms)
        return form.stages if form else None

    def _form(self, kernel: Kernel, size: SizeValues, values: list[int], forms: Forms) -> _Form | None:
        if (key := (kernel.form, *[values[each] for each in kernel.form_sizes])) not in forms:
            forms[key] = self._bind_form(kernel, size)
        return forms[key]

    def _bind_form(self, example: Kernel, size: SizeValues) -> _Form | None:
        """None if the kernels of this form have nothing to do."""
        if example.nest is not None:
            geometry = example.nest.geometry(size)
            return geometry and _nest_form(
                example.source, self._functions[example.source], geometry, example.windows
            )
        call = example.fused.call
        assert call is not None
        if not size(arena.bytes_of(call.result)):
            return None
        bound = bind_call(self.context, self.load, call, size)
        return (
            _Form(bound.launch, bound.scratch_bytes, needs_addresses(call), bound.stages)
            if bound
            else _AS_NEST
        )

    def _launch_as_nest(self, kernel: Kernel, size: SizeValues, values: list[int]) -> Launch:
        sizes = [0]

        def position(each: Size) -> int:
            sizes.append(size(each))
            return len(sizes) - 1

        call = kernel.fused.call
        assert call is not None
        nest = NestKernel(fallback_nest(call, size), commits=False)
        arguments = [
            (base, values[offset] + sizes[more])
            for base, offset, more in self._nest_arguments(nest, self.control.first_check, position)
        ]
        geometry, (function,) = nest.geometry(size), self.load([nest.source])
        assert geometry is not None
        form = _nest_form(nest.source, function, geometry, 1)
        return Launch(kernel.number, kernel.fused, form.run, arguments, form.scratch_bytes)


# Stands for the form of the calls that run as their `fallback_nest`.
_AS_NEST = _Form(lambda: None, 0)


def _sources(kernels: Sequence[Kernel]) -> Iterable[str]:
    for kernel in kernels:
        yield from [kernel.source] if kernel.source else _sources(kernel.body)


def _form_of(call: Call) -> tuple[Hashable, list[Size]]:
    """The call without its buffers, its operands' offsets and its symbolic sizes, and those sizes."""
    sizes: list[Size] = []

    def described(item: Any) -> Hashable:
        if isinstance(item, SymbolicSize):
            sizes.append(item)
            return SymbolicSize
        if isinstance(item, Buffer):
            item = item.whole()
        if isinstance(item, Strided):
            item = (item.dtype, item.shape, item.strides, item.offset)
        elif dataclasses.is_dataclass(item):
            item = tuple(getattr(item, field.name) for field in dataclasses.fields(item))
        return tuple(map(described, item)) if isinstance(item, tuple) else item

    at_zero = call.map_operands(lambda view: Strided(view.buffer, view.shape, view.strides, 0))
    return (type(call), described(at_zero)), sizes


def _nest_form(source: str, function: Any, geometry: Geometry, windows: int) -> _Form:
    grid, block = (*geometry.grid, windows), geometry.block

    def run(stream: Any, *arguments: int) -> None:
        for numbers in geometry.launches:
            function(grid, block, arguments + numbers, stream=stream)

    stages = Stages([Stage(source, grid, block, each) for each in geometry.launches], geometry.scratch_bytes)
    return _Form(run, geometry.scratch_bytes, stages=stages)
