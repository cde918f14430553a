"""A fused loop nest as a CUDA kernel.

A thread takes a few adjacent elements of the last axis, so accesses are coalesced and 16 bytes wide.
An item is one such run of the kept axes, and a team of threads shares each item's reductions. Teams lie
along the block's x if the last axis is reduced, and along its y if not. Indices are 64-bit throughout.

A few long reductions are cut into *parts* along the grid's y. A pass that needs the totals of an earlier one
cannot wait for the other parts inside a launch, so the kernel is then launched once for each pass.

Every parameter is an int64. Known sizes and strides are written into the code, except the first size.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from oarlock.graph.sizes import Size, SizeValues
from oarlock.kernels.compiler import REDUCTIONS, LoopNest, Store
from oarlock.kernels.gpu.arithmetic import C_TYPES, accumulator, compute, constant, scatter

NAME = "KERNEL"
# On an H100, other block sizes from 128 to 1,024 are no faster, nor is a thread with 8 elements instead of 4.
_THREADS = 256
_LARGEST_ACCUMULATOR = 16
# A reduction with fewer blocks than this leaves a large GPU idle, and is cut into parts.
ENOUGH_BLOCKS = 512
_LEAST_STEPS_FOR_A_PART = 8


class Parameter(NamedTuple):
    """`detail` is a size, or the number of the access whose `word` or `offset` this is."""

    name: str
    kind: Literal["size", "word", "offset", "control", "first_check", "scratch", "counters"]
    detail: Size = 0


class Geometry(NamedTuple):
    """`launches` has for each launch the arguments that follow those of the kernel's `parameters`."""

    grid: tuple[int, int]
    block: tuple[int, int]
    scratch_bytes: int
    launches: Sequence[tuple[int, ...]]


def power_of_two(count: int, most: int) -> int:
    return min(1 << max(count - 1, 0).bit_length(), most)


class NestKernel:
    """`source` defines a function called `NAME`."""

    def __init__(self, nest: LoopNest, commits: bool) -> None:
        self.nest = nest
        self.parameters: list[Parameter] = []
        self._varies, _ = nest.dependence
        self._last = len(nest.shape) - 1
        self._passes = nest.passes()
        self._reductions = [number for reductions, _ in self._passes for number in reductions]
        self._lanes = self._choose_lanes()
        # A reduction along the last axis adds its lanes into one total.
        self._totals = 1 if nest.reduced[-1] else self._lanes
        self._lines: list[str] = []
        self._depth = 1
        self._write(commits)
        names = [each.name for each in self.parameters] + ["pass"] * (len(self._passes) > 1)
        parameters = ", ".join(f"i64 {name}" for name in names)
        head = f'extern "C" __global__ void __launch_bounds__({_THREADS}) {NAME}({parameters}) {{'
        self.source = "\n".join([head, *self._lines, "}\n"])

    def _choose_lanes(self) -> int:
        nest = self.nest
        sizes = [
            each.buffer.dtype.itemsize for each in nest.accesses if each.buffer and each.strides[-1] != 0
        ]
        is_short = isinstance(nest.shape[-1], int) and nest.shape[-1] < 32
        if is_short or any(store.offset is not None for store in nest.stores):
            return 1
        return 8 if max(sizes, default=4) <= 2 and not self._reductions else 4

    def geometry(self, size: SizeValues) -> Geometry | None:
        """The launch's grid and block, or None if the result is empty."""
        counts = list(size.of(self.nest.shape))
        counts[-1] = -(-counts[-1] // self._lanes)
        items, steps = (
            math.prod(counts[axis] for axis in self.nest.axes(reduced=flag)) for flag in (False, True)
        )
        if not items:
            return None
        if self.nest.reduced[-1]:
            team = power_of_two(-(-steps // (1 if items < ENOUGH_BLOCKS else 4)), _THREADS)
            block = (team, across := power_of_two(items, _THREADS // team))
        else:
            # Eight threads of four floats read a whole cache line of each row, and narrow blocks are many.
            team = power_of_two(
                steps, _THREADS // power_of_two(items, 8 if items < 32 * ENOUGH_BLOCKS else 32)
            )
            # Idle threads cost nothing without a reduction, and one block lets a graph serve many sizes.
            across = power_of_two(items, _THREADS // team) if self._reductions else _THREADS // team
            block = (across, team)
        blocks, parts = -(-items // across), 1
        if self._reductions:
            parts = max(1, min(ENOUGH_BLOCKS // blocks, steps // (team * _LEAST_STEPS_FOR_A_PART)))
        totals = len(self._reductions) * blocks * across * parts * self._totals
        passes = [(number,) for number in range(len(self._passes) if parts > 1 else 1)]
        launches: Sequence[tuple[int, ...]] = passes if len(self._passes) > 1 else [()]
        return Geometry((blocks, parts), block, totals * _LARGEST_ACCUMULATOR if parts > 1 else 0, launches)

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")

    def _parameter(self, parameter: Parameter) -> str:
        if parameter not in self.parameters:
            self.parameters.append(parameter)
        return parameter.name

    def _size(self, name: str, size: Size) -> str:
        return f"{size}ll" if isinstance(size, int) else self._parameter(Parameter(name, "size", size))

    def _extent(self, axis: int) -> str:
        size = self.nest.shape[axis]
        return self._size(f"size{axis}", size) if axis else self._parameter(Parameter("size0", "size", size))

    def _steps(self, axis: int) -> str:
        is_vector = axis == self._last and self._lanes > 1
        return (
            f"(({self._extent(axis)} + {self._lanes - 1}) / {self._lanes})"
            if is_vector
            else self._extent(axis)
        )

    def _stride(self, access: int, axis: int) -> str:
        return self._size(f"stride{access}_{axis}", self.nest.accesses[access].strides[axis])

    def _at(self, access: int) -> str:
        """The address of the thread's first element, or for a position its number."""
        strides = self.nest.accesses[access].strides
        steps = (
            f"i{axis} * {self._stride(access, axis)}" for axis, stride in enumerate(strides) if stride != 0
        )
        return f"({' + '.join([f'base{access}', *steps])})"

    def _write(self, commits: bool) -> None:
        nest, control = self.nest, Parameter("control", "control")
        if commits:
            self._line(f"if (error_slot({self._parameter(control)})->failed) return;")
        for number, (buffer, _, offset) in enumerate(nest.accesses):
            if buffer is None:
                self._line(f"const i64 base{number} = {self._size(f'offset{number}', offset)};")
            else:
                word = self._parameter(Parameter(f"word{number}", "word", number))
                start = self._parameter(Parameter(f"offset{number}", "offset", number))
                self._line(f"auto base{number} = locate<{C_TYPES[buffer.dtype]}>({word}, {start});")
        across, along = ("y", "x") if nest.reduced[-1] else ("x", "y")
        self._line(f"const i64 item = (i64)blockIdx.x * blockDim.{across} + threadIdx.{across};")
        self._line(f"const bool is_inside = item < {self._count(reduced=False)};")
        if not self._reductions:
            self._line("if (!is_inside) return;")
            self._unravel("item", nest.axes(reduced=False))
            self._write_elements([], nest.stores, has_lanes=True)
            return
        spacing = "1" if nest.reduced[-1] else "(int)blockDim.x"
        self._line(f"const Team team = {{(int)threadIdx.{along}, (int)blockDim.{along}, {spacing}}};")
        self._line(f"__shared__ double shared[{_THREADS * self._totals * _LARGEST_ACCUMULATOR // 8}];")
        self._unravel("item", nest.axes(reduced=False))
        for number, (reductions, stores) in enumerate(self._passes):
            self._write_pass(number, reductions, stores)
        with self._block("if (is_inside && team.member == 0)"):
            self._write_elements(
                [], [each for each in nest.stores if not each.per_element], not nest.reduced[-1]
            )

    def _count(self, *, reduced: bool) -> str:
        return " * ".join(map(self._steps, self.nest.axes(reduced=reduced))) or "1"

    def _unravel(self, flat: str, axes: Sequence[int]) -> None:
        for axis in reversed(axes):
            index = flat if axis == axes[0] else f"{flat} % {self._steps(axis)}"
            self._line(f"const i64 i{axis} = {index}{f' * {self._lanes}' * (axis == self._last)};")
            if axis == self._last:
                left = f"{self._extent(axis)} - i{axis}"
                self._line(
                    f"const int count = {left} < {self._lanes} ? {left} : {self._lanes};"
                    if self._lanes > 1
                    else "const int count = 1;"
                )
            flat = f"{flat} / {self._steps(axis)}"

    def _accumulator(self, number: int) -> tuple[str, str, str]:
        instruction = self.nest.instructions[number]
        return accumulator(instruction.kind, self.nest.instructions[instruction.operands[0]].dtype)

    def _write_pass(self, pass_number: int, reductions: list[int], stores: list[Store]) -> None:
        for number in reductions:
            name, _, start = self._accumulator(number)
            self._line(f"{name} total{number}[] = {{{', '.join([f'{{{start}}}'] * self._totals)}}};")
        # With parts, a launch takes the totals of earlier passes from scratch memory, and returns after its
        # own pass. So a launch that reaches the last pass is the one for that pass.
        is_last = pass_number == len(self._passes) - 1
        is_own = "true" if is_last else f"pass == {pass_number}"
        first, end = "blockIdx.y * team.size + team.member", self._count(reduced=True)
        with self._block(f"if (gridDim.y == 1 || {is_own})"):
            with self._block(
                f"for (i64 step = {first}; is_inside && step < {end}; step += gridDim.y * team.size)"
            ):
                self._unravel("step", self.nest.axes(reduced=True))
                self._write_elements(reductions, stores, has_lanes=True)
            for number in reductions:
                self._line(f"merge_team(total{number}, team, shared);")
        with self._block("if (gridDim.y > 1)"):
            self._write_parts(reductions, is_own, is_last)

    def _write_parts(self, reductions: list[int], is_own: str, is_last: bool) -> None:
        scratch, counters = (self._parameter(Parameter(kind, kind)) for kind in ("scratch", "counters"))
        for number in reductions:
            position = f"item * {len(self._reductions)} + {self._reductions.index(number)}"
            address = f"{scratch} + ({position}) * gridDim.y * {self._totals * _LARGEST_ACCUMULATOR}"
            self._line(f"auto parts{number} = ({self._accumulator(number)[0]}*)({address});")
            self._line(f"if ({is_own}) leave_part(total{number}, team, parts{number});")
        self._line(f"if ({f'!is_last_part({counters})' if is_last else is_own}) return;")
        for number in reductions:
            start = self._accumulator(number)[2]
            self._line(f"merge_parts(total{number}, {{{start}}}, team, parts{number}, shared);")

    def _write_elements(self, reductions: list[int], stores: Sequence[Store], has_lanes: bool) -> None:
        """Loads, then computes lane by lane, then stores."""
        instructions = self.nest.instructions
        lanes, count = (self._lanes, "count") if has_lanes else (1, "1")
        roots = [instructions[number].operands[0] for number in reductions]
        needed = self.nest.needed_by([*roots, *(number for store in stores for number in store.inputs)])
        varying = [number for number in needed if self._last in self._varies[number]]

        def run_of(access: int) -> str:
            return f"{self._at(access)}, {self._stride(access, self._last)}, {count}"

        for number in needed:
            if number not in varying:
                self._write_instruction(number, is_varying=False)
            elif instructions[number].kind == "load":
                self._line(f"auto lanes{number} = load<{lanes}>({run_of(instructions[number].detail)});")
        plain = [store for store in stores if store.offset is None]
        for store in plain:
            self._line(
                f"Lanes<{C_TYPES[instructions[store.value].dtype]}, {lanes}> out{store.access} = {{}};"
            )
        self._lines.append("#pragma unroll")
        with self._block(f"for (int lane = 0; lane < {lanes}; ++lane)"):
            # Arithmetic on the lanes past a row's end is harmless, and cheaper than a branch.
            for number in varying:
                self._write_instruction(number, is_varying=True)
            for number, root in zip(reductions, roots, strict=True):
                total = f"total{number}[{'0' if self._totals == 1 else 'lane'}]"
                term = f"({self._accumulator(number)[1]})v{root}"
                term += f" * {term}" * (instructions[number].kind == "sum_of_squares")
                self._line(f"if (lane < {count}) {total}.merge({{{term}}});")
            for store in stores:
                if store.offset is None:
                    self._line(f"out{store.access}[lane] = v{store.value};")
                else:
                    target = f"{self._at(store.access)} + v{store.offset}"
                    write = scatter(store.combine, instructions[store.value].dtype, target, f"v{store.value}")
                    self._line(f"if (v{store.valid}) {write}")
        for store in plain:
            self._line(f"store({run_of(store.access)}, out{store.access});")

    def _write_instruction(self, number: int, is_varying: bool) -> None:
        kind, dtype, numbers, detail = self.nest.instructions[number]
        operands = [f"v{each}" for each in numbers]

        def at() -> str:
            return (
                f"({self._at(detail)} + lane * {self._stride(detail, self._last)})"
                if is_varying
                else self._at(detail)
            )

        if kind == "constant":
            value = constant(detail, dtype)
        elif kind == "size":
            value = self._size(f"number{detail}", self.nest.sizes[detail])
        elif kind == "load":
            value = f"lanes{number}[lane]" if is_varying else f"*{at()}"
        elif kind == "position":
            value = at()
        elif kind == "gather":
            value = f"{operands[1]}{' && lane < count' * is_varying} ? {at()}[{operands[0]}] : 0"
        elif kind == "check":
            control, first = (self._parameter(Parameter(each, each)) for each in ("control", "first_check"))
            call = f"check({', '.join(operands)}, {control}, {first} + {detail})"
            value = f"lane < count && {call}" if is_varying else call
        elif kind in REDUCTIONS:
            value = f"total{number}[{'lane' if is_varying else 0}].result()"
        else:
            value = compute(kind, dtype, operands, self.nest.instructions[numbers[0]].dtype)
        self._line(f"const {C_TYPES[dtype]} v{number} = {value};")
