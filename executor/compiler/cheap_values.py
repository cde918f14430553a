"""Repeats a cheap formula of the forward pass inside the gradient's loops, so that its result is not kept.

That is free if the formula reads just one large tensor, and the backward pass keeps that one anyway. An
example is a batch norm's result, which an activation's gradient reads: it follows from the norm's input. A
value that a built-in kernel reads is always kept, since making it again would take a pass of its own.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from oarlock.executor.compiler.loops import Loop, NodeCall
from oarlock.graph.ir.formula import Expression
from oarlock.graph.ir.views import Buffer

# Each of these is about one instruction, and gives the same bits in any kernel.
_CHEAP = ("load", "constant", "cast", "add", "subtract", "multiply", "negate", "where", "less", "less_equal")
_MOST_PARTS = 24


def repeat_cheap_values(work: Sequence[Loop | NodeCall], stored: Collection[Buffer]) -> list[Loop | NodeCall]:
    """The `stored` buffers are in memory in any case. The work that is left without readers stays."""
    first = next((index for index, item in enumerate(work) if item.node.role == "backward"), len(work))
    later_readers: dict[Buffer, list[Loop | NodeCall]] = defaultdict(list)
    for item in work[first:]:
        for buffer in dict.fromkeys(item.reads):
            later_readers[buffer].append(item)
    # The forward results that are not kept, each with a loop that makes it from kept ones if that is cheap.
    dropped: dict[Buffer, Loop | None] = {}
    for item in work[:first]:
        cheap = _from_kept(item, dropped)
        for buffer in (each for each in item.results if each not in stored):
            readers = later_readers.get(buffer, ())
            if not readers or (cheap and all(_lines_up(each, cheap) for each in readers)):
                dropped[buffer] = cheap
    return [*work[:first], *(_inlined(x, dropped) if isinstance(x, Loop) else x for x in work[first:])]


def _from_kept(item: Loop | NodeCall, dropped: Mapping[Buffer, Loop | None]) -> Loop | None:
    if not isinstance(item, Loop) or not item.is_sole_writer or any(x.kind not in _CHEAP for x in item.parts):
        return None
    large = {part.detail.buffer for part in item.parts if _is_large_load(part)}
    sources = {buffer: dropped[buffer] for buffer in large if buffer in dropped}
    if not all(source and _lines_up(item, source) for source in sources.values()):
        return None
    loop = _inlined(item, sources)
    loads = {part.detail for part in loop.parts if _is_large_load(part)}
    return loop if len(loads) <= 1 and len(loop.parts) <= _MOST_PARTS else None


def _is_large_load(part: Expression) -> bool:
    """Whether it loads another element at each point. What is broadcast is small enough to keep."""
    return part.kind == "load" and bool(part.detail.strides) and 0 not in part.detail.strides


def _lines_up(reader: Loop | NodeCall, writer: Loop) -> bool:
    """Whether the reader is a loop that loads, at each point, only what the writer makes there."""
    if not isinstance(reader, Loop) or reader.shape != writer.shape or reader.base is not None:
        return False
    reads = (part for part in reader.parts if part.kind in ("load", "gather"))
    own = (part for part in reads if part.detail.buffer is writer.result)
    return all(part.kind == "load" and part.detail == writer.target for part in own)


def _inlined(loop: Loop, writers: Mapping[Buffer, Loop | None]) -> Loop:
    def change(part: Expression) -> Expression | None:
        writer = writers.get(part.detail.buffer) if part.kind == "load" else None
        return writer.formula if writer else None

    return loop.substituted(change) if any(map(writers.get, loop.reads)) else loop
