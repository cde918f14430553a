"""Decides which loops share a kernel.

A group is open until another group reads from it. A loop merges with every open group that it reads
element for element, and the merged group moves to the end of the order. Nothing depends on an open
group, so this can make no cycle, and one pass over the loops is enough. A write in place closes the groups
that read or make the old value, so none of them moves past it. Nor does a gradient move far
(`_must_stay`), since the activations that it reads would live until then.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock.executor.compiler.loops import Loop, NodeCall
from oarlock.graph.dtypes import FLOAT32
from oarlock.graph.ir.calls import Call
from oarlock.graph.ir.views import Buffer, row_major_strides
from oarlock.graph.sizes import Shape, product
from oarlock.kernels.backend import Backend
from oarlock.kernels.compiler import SUMS, Access

# Beyond these a kernel takes long to compile, or runs out of registers for its addresses.
_MOST_PARTS = 512
_MOST_STREAMS = 24
# How many calls a gradient may move past. That is enough for the gradients of one layer.
_MOST_CALLS_PASSED = 4


class Space(NamedTuple):
    """A group's iteration space. Its loops have all of `shape`, or only the axes that are not `reduced`."""

    shape: Shape
    reduced: tuple[int, ...] = ()

    @property
    def kept(self) -> Shape:
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self.reduced)

    @property
    def allows_second_pass(self) -> bool:
        """Whether a pass after the reductions pays: rows must be trailing axes, and not few and long."""
        rows, length = product(self.kept), product(self.shape[axis] for axis in self.reduced)
        few_long_rows = isinstance(rows, int) and isinstance(length, int) and length > 4096 * rows
        return bool(self.kept) and self.reduced[0] == len(self.kept) and not few_long_rows

    def merged(self, other: "Space") -> "Space | None":
        outer, inner = (self, other) if self.reduced else (other, self)
        return (
            outer
            if inner == outer or (not inner.reduced and inner.shape in (outer.shape, outer.kept))
            else None
        )

    def embed(self, loop: Loop, access: Access) -> Access:
        """One of the loop's accesses, with a stride for each axis of this space."""
        given = iter(access.strides or itertools.repeat(0))
        is_row = len(loop.shape) < len(self.shape)
        strides = tuple(
            0 if is_row and axis in self.reduced else next(given) for axis in range(len(self.shape))
        )
        return access._replace(strides=strides)


@dataclass(eq=False)
class Group:
    """`space` is None for a call that has no epilogue yet."""

    space: Space | None
    loops: list[Loop] = field(default_factory=list)
    head: NodeCall | None = None
    is_open: bool = True
    is_deferred: bool = False
    streams: set[Buffer] = field(default_factory=set)
    parts: int = 0
    # How many calls there are up to its place in the order.
    calls_so_far: int = 0

    @property
    def members(self) -> list[Loop | NodeCall]:
        return [self.head, *self.loops] if self.head else [*self.loops]


def fuse(
    work: Sequence[Loop | NodeCall], deferred: Collection[Loop], elided: Collection[Loop], backend: Backend
) -> list[Group]:
    """Returns the groups in running order. Those of the `deferred` loops, which write state, come last.

    The `elided` copies are in no group. Each marks the place from which its source is overwritten.
    """
    order: dict[Group, None] = {}
    group_of: dict[Buffer, Group] = {}
    writers: dict[Buffer, Loop | NodeCall] = {}
    readers: dict[Buffer, list[Buffer]] = {}
    calls = 0
    for item in work:
        if item in elided:
            (old,) = item.reads
            for buffer in (old, *readers.get(old, ())):
                if buffer in group_of:
                    group_of[buffer].is_open = False
            continue
        for buffer in item.reads:
            readers.setdefault(buffer, []).append(item.result)
        sources = dict.fromkeys(group_of[buffer] for buffer in item.reads if buffer in group_of)
        if isinstance(item, NodeCall):
            calls += 1
            group = Group(None, head=item, is_open=backend.takes_epilogue(item.call))
        else:
            group = Group(
                Space(item.shape, item.reduced), is_open=item.is_sole_writer, is_deferred=item in deferred
            )
            group.streams = {
                part.detail.buffer for part in item.parts if part.kind == "load" and part.detail.strides
            }
            group.parts = len(item.parts)
            # A reduction among the sources settles the space, so those go first.
            for source in sorted(sources, key=lambda source: not (source.space and source.space.reduced)):
                may_move = source.is_open and not _must_stay(source, item, calls)
                if may_move and _absorb(group, item, source, group_of, writers, backend):
                    del order[source], sources[source]
            # Reductions of one tensor, such as its least and its greatest element, share one pass over it.
            last = next(reversed(order), None)
            is_sibling = last is not None and _is_sibling(last, group, item)
            if last and is_sibling and _absorb(group, item, last, group_of, writers, backend):
                del order[last]
            group.loops.append(item)
        for source in sources:
            source.is_open = False
        for member in group.members:
            group_of.update(dict.fromkeys(member.results, group))
        writers[item.result] = item
        order[group], group.calls_so_far = None, calls
    return [group for group in order if not group.is_deferred] + _merge_scalars(
        [each for each in order if each.is_deferred]
    )


def _must_stay(source: Group, reader: Loop, calls: int) -> bool:
    """Whether the group is a gradient's call or reduction, and its reader comes late, as clipping does."""
    shrinks = source.head or (source.space and source.space.reduced)
    is_far = reader.node.role == "optimize" or calls - source.calls_so_far > _MOST_CALLS_PASSED
    return bool(shrinks) and is_far and (source.head or source.loops[-1]).node.role == "backward"


def _absorb(
    group: Group,
    loop: Loop,
    source: Group,
    group_of: dict[Buffer, Group],
    writers: dict[Buffer, Loop | NodeCall],
    backend: Backend,
) -> bool:
    """Merges `source` into the group that `loop` is about to join, if that is valid and worth it."""
    assert group.space is not None
    space = group.space.merged(source.space or group.space)
    head = source.head or group.head
    streams = {each for each in group.streams if group_of.get(each) is not source} | source.streams
    loops = (loop, *group.loops, *source.loops)
    if (
        space is None
        or source.is_deferred != group.is_deferred
        or (loop.scatter is not None and not _can_feed_scatter(source, loop))
        or (source.head and group.head)
        or (head and space.reduced and not _can_sum_columns(head.call, space, loops, backend))
        or group.parts + source.parts > _MOST_PARTS
        or len(streams) > _MOST_STREAMS
    ):
        return False
    for part in loop.parts:
        if part.kind not in ("load", "gather") or group_of.get(part.detail.buffer) is not source:
            continue
        if part.kind == "gather" or not _lines_up(space, loop, part.detail, writers[part.detail.buffer]):
            return False
    group.space, group.head, group.streams = space, head, streams
    group.loops += source.loops
    group.parts += source.parts
    return True


def _can_sum_columns(call: Call, space: Space, loops: Sequence[Loop], backend: Backend) -> bool:
    """Whether the reductions among the loops are sums that the call's epilogue can make."""
    shape = call.result.shape
    return (
        space.reduced == tuple(range(len(space.shape) - 1))
        and space.shape[-1:] == shape[-1:]
        and product(space.shape) == product(shape)
        and all(
            each.formula.kind in SUMS and each.formula.operands[0].dtype == FLOAT32
            for each in loops
            if each.reduced
        )
        and backend.takes_column_sums(call)
    )


def _is_sibling(earlier: Group, group: Group, loop: Loop) -> bool:
    """Whether the loop is a reduction on its own, and the earlier group only reduces the same tensor so."""
    is_alike = earlier.is_open and earlier.space == group.space and earlier.streams == group.streams
    return is_alike and not group.loops and all(each.reduced for each in (loop, *earlier.loops))


def _can_feed_scatter(source: Group, scatter: Loop) -> bool:
    """Only plain elementwise work can."""
    return source.head is None and source.space == Space(scatter.shape)


def _lines_up(space: Space, loop: Loop, read: Access, writer: Loop | NodeCall) -> bool:
    """Whether, at each point of the space, the loop reads just the element that the writer makes there."""
    if isinstance(writer, NodeCall):
        result = writer.result
        same_rows = space.shape[-1:] == result.shape[-1:] and product(space.shape) == product(result.shape)
        return same_rows and read == Access(result, row_major_strides(space.shape), 0)
    from_row = bool(writer.reduced) or len(writer.shape) < len(space.shape)
    if from_row and len(loop.shape) == len(space.shape) and not space.allows_second_pass:
        return False
    return space.embed(loop, read) == space.embed(writer, writer.target)


def _merge_scalars(groups: list[Group]) -> list[Group]:
    """Puts the scalar updates that nothing reads (step counts, Adam's powers) into one last kernel.

    Coming last, they can overwrite the old values, which the other updates have read by then.
    """
    others: list[Group] = []
    merged: list[Group] = []
    for group in groups:
        if not (group.is_open and group.space == Space(())):
            others.append(group)
        elif merged and merged[-1].parts + group.parts <= _MOST_PARTS:
            merged[-1].loops += group.loops
            merged[-1].parts += group.parts
        else:
            merged.append(group)
    return others + merged
