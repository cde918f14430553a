"""Generated kernels that read their changing arguments from device memory, so one graph serves many sizes."""

import functools
import itertools
import re
from array import array
from collections.abc import Collection, Hashable, Iterator, Sequence

from oarlock.graph.dtypes import INT64
from oarlock.kernels.gpu.generated_call import GeneratedCall, Stage, Stages
from oarlock.kernels.gpu.launches import NO_BASE, Launch
from oarlock.kernels.gpu.loop_nest import NAME
from oarlock.kernels.gpu.routine import GPURoutine, Kernel, SymbolicArgument

_WORD = 8
# So many blocks that return at once take about as long as a launch with one block does.
_LEAST_BLOCKS = 256
_HEAD = re.compile(rf"{NAME}\(([^)]*)\) \{{")


def _with_room(stage: Stage) -> Stage:
    """The stage without its numbers, and with a grid that many sizes share. Its spare blocks do nothing."""
    blocks = max(_LEAST_BLOCKS, 1 << (stage.grid[0] - 1).bit_length())
    has_room = blocks < 2**31 and "gridDim.x" not in stage.source
    return stage._replace(grid=(blocks, *stage.grid[1:]) if has_room else stage.grid, numbers=())


def signature(bound: Stages) -> Hashable:
    """All that a graph freezes of these launches, and whether they use the scratch memory."""
    return bool(bound.scratch_bytes), *map(_with_room, bound.stages)


def _reading_table(source: str, are_read: Sequence[bool]) -> str:
    """The kernel with a further parameter, the address of the number of blocks that have work.

    Those of its first parameters that `are_read`, and all its later ones, become addresses of their values.
    """
    head = _HEAD.search(source)
    assert head is not None
    names = [each.split()[-1] for each in head[1].split(",")]
    lines = [f"{NAME}({head[1]}, i64 busy_blocks) {{", "if (blockIdx.x >= *(const i64*)busy_blocks) return;"]
    lines += [
        f"{name} = *(const i64*){name};"
        for number, name in enumerate(names)
        if number >= len(are_read) or are_read[number]
    ]
    return source[: head.start()] + "\n    ".join(lines) + source[head.end() :]


class SizeTable:
    """The `launches` of some generated kernels, and the words of device memory that they read.

    Each of `groups` has kernels that run the same stages. The table holds the numbers and the count of
    blocks of each stage, and then each argument that depends on a value at a `changing` position.
    """

    def __init__(
        self,
        routine: GPURoutine,
        groups: Sequence[tuple[Sequence[Kernel], Stages]],
        values: list[int],
        changing: Collection[int],
    ) -> None:
        context, moving = routine.context, routine.control.words

        def is_read(argument: SymbolicArgument) -> bool:
            # An address in the table is whole, so the word that goes with it must stay 0.
            base, offset, size = argument
            return offset in changing or size in changing or abs(base) in moving

        arguments = (each for kernels, _ in groups for kernel in kernels for each in kernel.arguments)
        self._arguments = list(dict.fromkeys(filter(is_read, arguments)))
        count = len(self._arguments) + len(numbers_of([stages for _, stages in groups]))
        self._context, self._memory = context, context.allocate((count,), INT64)
        addresses: Iterator[int] = itertools.count(self._memory.data.ptr, _WORD)
        words = [
            [[next(addresses) for _ in range(len(stage.numbers) + 1)] for stage in bound.stages]
            for _, bound in groups
        ]
        word_of = dict(zip(self._arguments, addresses, strict=False))

        rewritten = functools.cache(_reading_table)
        planned = []
        for (kernels, bound), numbers in zip(groups, words, strict=True):
            for kernel in kernels:
                are_read = tuple(map(is_read, kernel.arguments))
                stages = [
                    _with_room(stage)._replace(source=rewritten(stage.source, are_read), numbers=own)
                    for stage, own in zip(bound.stages, numbers, strict=True)
                ]
                planned.append((kernel, bound._replace(stages=stages)))
        # Compiling them all at once is much quicker.
        routine.load([stage.source for _, bound in planned for stage in bound.stages])
        self.launches = [
            Launch(
                kernel.number,
                kernel.fused,
                GeneratedCall(context.xp.cuda.driver, routine.load, bound).launch,
                [
                    (NO_BASE, word_of[each])
                    if each in word_of
                    else (each[0], values[each[1]] + values[each[2]])
                    for each in kernel.arguments
                ],
                bound.scratch_bytes,
            )
            for kernel, bound in planned
        ]

    def update(self, numbers: list[int], values: list[int], bases: list[int]) -> None:
        """`numbers` are from `numbers_of`. The caller holds the context's lock."""
        words = numbers + [
            bases[base] + values[offset] + values[size] for base, offset, size in self._arguments
        ]
        if words:
            self._context.send_words(self._memory.data.ptr, array("q", words))


def numbers_of(groups: Sequence[Stages]) -> list[int]:
    """The first words of a table."""
    return [each for bound in groups for stage in bound.stages for each in (*stage.numbers, stage.grid[0])]
