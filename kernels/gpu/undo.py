"""The kernels that put back the windows of state which a failed step has written.

The host does not wait to learn whether a step has failed, so every step launches them, and they return at
once unless the error flag is up. To make that cheap, one launch serves many windows of the same form.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping

from oarlock.graph.ir.views import Buffer
from oarlock.kernels.compiler import FusedKernel
from oarlock.kernels.gpu.launches import NO_BASE, Launch
from oarlock.kernels.gpu.loop_nest import NAME, NestKernel

# A kernel's parameters may take 4 KiB. Two of them are no window's own, and a `SizeTable` adds another.
_MOST_PARAMETERS = 4096 // 8 - 3
# The first argument, in a launch that obeys the error flag.
IF_FAILED = -1


def batches(
    undos: Mapping[FusedKernel, NestKernel], base_of: Callable[[Buffer], int]
) -> Iterator[list[FusedKernel]]:
    """Groups the kernels for one launch each. Those that write the same state keep their order."""
    earlier: Counter[int] = Counter()
    groups: dict[tuple[int, Hashable], list[FusedKernel]] = {}
    for kernel, nest in undos.items():
        (state,) = map(base_of, kernel.writes)
        groups.setdefault((earlier[state], (nest.source, nest.nest.shape)), []).append(kernel)
        earlier[state] += 1
    for _, kernels in sorted(groups.items(), key=lambda item: item[0][0]):
        most = _MOST_PARAMETERS // (1 + len(undos[kernels[0]].parameters))
        yield from (kernels[first : first + most] for first in range(0, len(kernels), most))


def batch_source(nest: NestKernel, count: int) -> str:
    """A kernel that runs the nest on the parameters of the window that the grid's z picks.

    It takes `IF_FAILED` and the control block's address. Then, for each window, it takes the number of the
    launch that wrote it, and the nest's own parameters.
    """
    head, body = nest.source.split("\n", 1)
    names = ["written_by", *(each.name for each in nest.parameters)]
    parameters = [
        "undo_stop",
        "undo_control",
        *(f"{name}_of{window}" for window in range(count) for name in names),
    ]
    choices = (
        f"case {window}: {' '.join(f'{name} = {name}_of{window};' for name in names)} break;"
        for window in range(count)
    )
    lines = [
        f"{head.partition(NAME)[0]}{NAME}({', '.join(f'i64 {name}' for name in parameters)}) {{",
        "if (undo_stop < 0 && !error_slot(undo_control)->failed) return;",
        f"i64 {', '.join(f'{name} = 0' for name in names)};",
        "switch (blockIdx.z) {",
        *choices,
        "}",
        "if (undo_stop >= 0 && written_by >= undo_stop) return;",
    ]
    return "\n    ".join(lines) + "\n" + body


def undoing_before(launch: Launch, number: int) -> Launch:
    """For a step that the host gives up: it undoes the launches before `number`, whatever the flag says."""
    return launch._replace(arguments=[(NO_BASE, number), *launch.arguments[1:]])
