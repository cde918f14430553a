"""Decides which window writes change their tensor where it lies.

An op that changes a window lowers to a copy of its base, followed by loops that write the window. If the base
is dead after that, the result takes over its memory and the copy is left out. A small part of the base that
is read later does not keep it alive, because that part is saved before the write.

State that the step goes on to read is written before the step is known to succeed. The old contents of its
window are saved first, and a loop that runs only after a failure puts them back.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from oarlock.executor.compiler.loops import Loop, NodeCall, access_of
from oarlock.executor.dataflow import Node
from oarlock.graph.ir.formula import Expression
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.sizes import Size, product
from oarlock.kernels.backend import Backend
from oarlock.kernels.compiler import Access


class WindowWrite(NamedTuple):
    """For reports: the op that makes `result`, and why it copies its base. That is None if it does not."""

    node: Node
    result: Buffer
    why_copied: str | None


@dataclass
class InPlace:
    """The work in running order, and what is written in place."""

    work: list[Loop | NodeCall] = field(default_factory=list)
    deferred: set[Loop] = field(default_factory=set)
    # The copies that are left out. They stay in `work` to mark where their bases are overwritten.
    elided: set[Loop] = field(default_factory=set)
    # For each buffer that lives in another's memory, that other one: an input, or the last of its chain.
    owners: dict[Buffer, Buffer] = field(default_factory=dict)
    writes: list[WindowWrite] = field(default_factory=list)
    # The loops that copy parts of an old value before it is overwritten.
    saves: set[Loop] = field(default_factory=set)
    # For each loop that writes state early, the loop that undoes it.
    undos: dict[Loop, Loop] = field(default_factory=dict)


def write_in_place(
    work: Sequence[Loop | NodeCall],
    deferred: Collection[Loop],
    results: Collection[Buffer],
    updates: Mapping[Buffer, Buffer],
    owns_updates: bool,
    backend: Backend,
) -> InPlace:
    """An input is written only by the chain of writes that ends in its own update."""
    early = [item for item in work if item not in deferred]
    items = [*early, *(item for item in work if item in deferred)]
    made = {buffer for item in items for buffer in item.results}
    carried = {
        buffer
        for item in items
        if isinstance(item, NodeCall)
        for buffer in item.results
        if buffer in item.reads
    }
    readers: dict[Buffer, list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        for buffer in dict.fromkeys(item.reads):
            readers[buffer].append(index)

    plan, saved_before = InPlace(), dict[int, list[Loop]]()
    # Going backwards, the end of each chain is known before its start.
    for index in reversed(range(len(items))):
        copy = items[index]
        if not isinstance(copy, Loop) or copy.base is None:
            continue
        base, last = copy.base.buffer, plan.owners.get(copy.result, copy.result)
        later = [reader for reader in readers[base] if reader > index]
        if not copy.base.is_whole:
            why = "the old value is a slice or a transpose of another tensor"
        elif base in results or base in updates:
            why = "the old value is needed after the segment"
        elif copy.result in carried and last in updates and not owns_updates:
            why = "the result is state, and the writes of a block cannot be undone"
        elif base not in made and updates.get(last) is not base:
            why = "the old value is an input that the result does not replace"
        elif base not in made and index < len(early) and not (owns_updates or backend.can_undo):
            why = "the step reads the new state, and this device cannot undo a write"
        elif (parts := _parts_read([items[reader] for reader in later], base)) is None:
            why = "the old value is read afterwards"
        else:
            why, plan.owners[base] = None, last
            plan.elided.add(copy)
            saved_before[index], copies = _saved(copy.node, parts)
            for reader in later:
                items[reader] = _reading(items[reader], copies)
        is_append = why is not None and product(copy.shape) != product(copy.result.shape)
        if not is_append and copy.result not in carried:
            plan.writes.append(WindowWrite(copy.node, copy.result, why))
    plan.writes.reverse()

    inputs = {plan.owners.pop(old): old for old in updates.values() if old in plan.owners}
    plan.owners = {buffer: inputs.get(last, last) for buffer, last in plan.owners.items()} | inputs
    state = set() if owns_updates else set(inputs.values())
    for index, item in enumerate(items):
        saves = saved_before.get(index, [])
        if index < len(early) and item in plan.elided and plan.owners.get(item.result) in state:
            for write in _window_loops(items, index):
                save, plan.undos[write] = _undo_record(write, item.reads[0], plan.owners)
                saves += save
        plan.saves.update(saves)
        plan.work += [*saves, item]
        if index >= len(early):
            plan.deferred.update(each for each in (*saves, item) if isinstance(each, Loop))
    return plan


def _window_loops(items: Sequence[Loop | NodeCall], copy: int) -> Iterator[Loop]:
    """The loops that write the window, which directly follow the copy of the base."""
    for index in range(copy + 1, len(items)):
        if not isinstance(item := items[index], Loop) or item.result is not items[copy].result:
            return
        yield item


def _undo_record(write: Loop, base: Buffer, overwritten: Collection[Buffer]) -> tuple[list[Loop], Loop]:
    """The loops that save what `write` is about to overwrite in `base`, and the loop that puts it back."""
    record = access_of(Buffer(write.shape, base.dtype).whole(), write.shape)
    old = Expression(
        "gather" if write.scatter else "load",
        base.dtype,
        *(write.scatter or ()),
        detail=write.target._replace(buffer=base),
    )
    undo = replace(write, formula=Expression("load", base.dtype, detail=record), combine="assign")
    # A scatter's index must still be there when it is undone.
    indices = [_view(undo, part.detail) for part in undo.parts if part.kind == "load"]
    saves, copies = _saved(write.node, [each for each in indices if each.buffer in overwritten])
    kept = _reading(undo, copies)
    assert isinstance(kept, Loop)
    return [*saves, Loop(write.node, write.shape, old, record, ops=[write.node])], kept


def _view(loop: Loop, access: Access) -> Strided:
    assert access.buffer is not None
    return Strided(access.buffer, loop.shape, access.strides or (0,) * len(loop.shape), access.offset)


def _unbroadcast(view: Strided) -> Strided:
    return view.take_axes([None if stride == 0 else axis for axis, stride in enumerate(view.strides)])


def _parts_read(readers: Sequence[Loop | NodeCall], buffer: Buffer) -> list[Strided] | None:
    """The views of `buffer` that are read, or None if saving them would cost as much as copying all of it."""
    views: list[Strided] = []
    for reader in readers:
        if isinstance(reader, NodeCall):
            views += reader.call.operands
        elif any(part.kind == "gather" and part.detail.buffer is buffer for part in reader.parts):
            return None
        else:
            views += [_view(reader, part.detail) for part in reader.parts if part.kind == "load"]
    parts = list(dict.fromkeys(view for view in views if view.buffer is buffer))
    whole, counts = product(buffer.shape), [product(_unbroadcast(part).shape) for part in parts]
    spare: Size = whole - sum(counts)
    # With symbolic sizes, a part is taken to be small unless it is the whole, or has more axes than the
    # buffer, as the overlapping windows of a convolution do.
    is_small = (
        spare > 0
        if isinstance(spare, int)
        else whole not in counts
        and all(sum(size != 1 for size in _unbroadcast(part).shape) <= len(buffer.shape) for part in parts)
    )
    return parts if is_small or not parts else None


def _saved(node: Node, views: Sequence[Strided]) -> tuple[list[Loop], dict[Strided, Strided]]:
    """Loops that copy the views, and each view's copy."""
    loops, copies = [], {}
    for view in views:
        source = _unbroadcast(view)
        target = Buffer(source.shape, source.dtype).whole()
        element = Expression("load", source.dtype, detail=access_of(source, source.shape))
        shape = tuple(size for size in source.shape if size != 1)
        loops.append(Loop(node, shape, element, access_of(target, source.shape), ops=[node]))
        copies[view] = target.broadcast_to(view.shape)
    return loops, copies


def _reading(item: Loop | NodeCall, copies: Mapping[Strided, Strided]) -> Loop | NodeCall:
    """The same work, reading the copies in place of their originals."""
    if isinstance(item, NodeCall):
        return NodeCall(item.node, item.call.map_operands(lambda view: copies.get(view, view)))

    def change(part: Expression) -> Expression | None:
        copy = copies.get(_view(item, part.detail)) if part.kind == "load" else None
        return None if copy is None else Expression("load", part.dtype, detail=access_of(copy, item.shape))

    return item.substituted(change)
