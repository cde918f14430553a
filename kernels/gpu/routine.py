"""A routine's kernels and their arguments, for all sizes.

A bind works out a list of *values*: each buffer's offset in the arena, and each distinct size. Every argument
of a launch is a base (see `launches.py`) and the sum of two of those.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph.ir.calls import Call
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.size_function import SizeFunction
from oarlock.graph.sizes import Size, SizeValues, SymbolicSize
from oarlock.kernels import arena
from oarlock.kernels.compiler import FusedKernel, MemoryPlan, SegmentInput
from oarlock.kernels.control import Repeat, all_kernels
from oarlock.kernels.gpu import undo
from oarlock.kernels.gpu.calls import needs_addresses
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.control_block import ControlBlock
from oarlock.kernels.gpu.launches import ARENA, FIRST_SLOT, NO_BASE, Load
from oarlock.kernels.gpu.loop_nest import NestKernel
from oarlock.kernels.gpu.stack import SCRATCH, ZERO, Stack

# A base, and the positions of two values.
SymbolicArgument: TypeAlias = tuple[int, int, int]


class Kernel(NamedTuple):
    """A loop nest, a batch of `windows` undo nests, a call, or a loop with a `body`.

    Kernels of one `form` differ only in their buffers if the values at their `form_sizes` are equal.
    """

    number: int
    fused: FusedKernel
    arguments: list[SymbolicArgument]
    # The positions of all the sizes that it depends on, with the lengths of its buffers in the arena.
    sizes: frozenset[int]
    form: int = -1
    form_sizes: Sequence[int] = ()
    nest: NestKernel | None = None
    source: str = ""
    windows: int = 1
    body: Sequence["Kernel"] = ()


class GPURoutine:
    def __init__(
        self,
        context: GPUContext,
        load: Load,
        kernels: Sequence[FusedKernel],
        inputs: Sequence[SegmentInput],
        memory: MemoryPlan,
    ) -> None:
        self.context, self.load, self.memory = context, load, memory
        everything = list(all_kernels(kernels))
        checks = [check for kernel in everything if kernel.nest for check in kernel.nest.checks]
        self.control = ControlBlock(context, inputs, len(memory.results), checks)
        self.input_count = len(inputs)
        self.slot_bytes = {slot: arena.bytes_of(each) for each, slot in memory.slots.items()}
        # A loop's slices have bases too, which each iteration replaces.
        slices = [
            each for kernel in everything if isinstance(kernel.call, Repeat) for each in kernel.call.slices
        ]
        self._bases = {buffer: FIRST_SLOT + slot for buffer, slot in memory.slots.items()}
        self._bases |= {each: base for base, each in enumerate(slices, FIRST_SLOT + len(memory.slots))}
        buffers = [buffer for born, _ in memory.lifetimes for buffer in born]
        # The positions among the values of each buffer's offset, and of each distinct size.
        self._offsets = {buffer: number for number, buffer in enumerate(buffers, SCRATCH + 1)}
        self.first_size, self._sizes = SCRATCH + 1 + len(buffers), dict[Size, int]()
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
        self.functions = dict(zip(sources, load(sources), strict=True))
        self._evaluate = SizeFunction(list(self._sizes))

    def _position(self, size: Size) -> int:
        return self._sizes.setdefault(size, self.first_size + len(self._sizes))

    def home(self, buffer: Buffer) -> tuple[int, int]:
        """The buffer's base, and the position of its offset."""
        owner = self.memory.owners.get(buffer, buffer)
        return (self._bases[owner], ZERO) if owner in self._bases else (ARENA, self._offsets[owner])

    def _kernel(
        self,
        number: int,
        fused: FusedKernel,
        arguments: list[SymbolicArgument],
        form: Hashable,
        form_sizes: Iterable[Size],
        **rest: Any,
    ) -> Kernel:
        owners = (self.memory.owners.get(each, each) for each in (*fused.reads, *fused.writes))
        positions = [self._position(each) for each in form_sizes]
        sizes = {*positions, *(size for _, _, size in arguments)}
        sizes.update(self._lengths[each] for each in owners if each in self._lengths)
        sizes.update(*(each.sizes for each in rest.get("body", ())))
        form_number = self._forms.setdefault(form, len(self._forms))
        return Kernel(number, fused, arguments, frozenset(sizes), form_number, positions, **rest)

    def _compile(self, number: int, kernel: FusedKernel, commits: bool) -> Kernel:
        if kernel.nest is not None:
            nest = NestKernel(kernel.nest, commits)
            arguments = self.nest_arguments(nest, self._first_checks[kernel], self._position)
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
        for number, batch in enumerate(undo.batches(nests, lambda each: self.home(each)[0]), len(kernels)):
            arguments = [self._number(undo.IF_FAILED), self._number(self.control.address)]
            # Like a commit, it must come after every check.
            fused = FusedKernel(["undo"], None, None, commits=True, undoes=batch[0].undoes)
            for each in batch:
                assert each.undoes is not None
                arguments.append(self._number(numbers[each.undoes]))
                arguments += self.nest_arguments(nests[each], self._first_checks[each], self._position)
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

    def _number(self, size: Size) -> SymbolicArgument:
        return NO_BASE, ZERO, self._position(size)

    def _address(self, view: Strided) -> SymbolicArgument:
        return *self.home(view.buffer), self._position(view.offset * view.dtype.itemsize)

    def _call_arguments(self, call: Call) -> list[SymbolicArgument]:
        arguments = []
        for address in map(self._address, (*call.operands, call.result.whole())):
            arguments += [address] if needs_addresses(call) else [(-address[0], ZERO, ZERO), address]
        return [*arguments, (ARENA, SCRATCH, ZERO)]

    def nest_arguments(
        self, nest: NestKernel, first_check: int, position: Callable[[Size], int]
    ) -> list[SymbolicArgument]:
        numbers = {
            "control": self.control.address,
            "counters": self.control.counters,
            "first_check": first_check,
        }
        arguments: list[SymbolicArgument] = []
        for _, kind, detail in nest.parameters:
            if kind in ("word", "offset"):
                assert isinstance(detail, int)
                buffer, _, offset = nest.nest.accesses[detail]
                assert buffer is not None
                base, start = self.home(buffer)
                if kind == "word":
                    arguments.append((-base, ZERO, ZERO))
                else:
                    arguments.append((base, start, position(offset * buffer.dtype.itemsize)))
            elif kind == "scratch":
                arguments.append((ARENA, SCRATCH, ZERO))
            else:
                arguments.append((NO_BASE, ZERO, position(numbers.get(kind, detail))))
        return arguments

    def evaluate(self, size: SizeValues) -> list[int]:
        """The values, with every offset still 0."""
        return [0] * self.first_size + list(self._evaluate(size))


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
