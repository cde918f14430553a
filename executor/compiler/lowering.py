"""Lowers nodes to loops and calls. A branch or a loop becomes one call, with a routine for each block.

A block reads the buffers around it where they lie. Its work on fixed values alone moves out to the enclosing
routine. In a loop's body everything from outside counts as fixed, so that is also how invariant work, such as
packing a weight, is hoisted.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from oarlock.executor.compiler.block_shapes import enter_block, output_metas
from oarlock.executor.compiler.in_place import WindowWrite
from oarlock.executor.compiler.loops import Loop, LoopCollector, NodeCall
from oarlock.executor.compiler.routine import Routine
from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.graph.blocks import BlockOp
from oarlock.graph.definition import as_list
from oarlock.graph.dtypes import INT64
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.control_flow import BranchOp
from oarlock.graph.ops.creation import lower_contents
from oarlock.graph.ops.views import RESHAPING
from oarlock.kernels.backend import Backend
from oarlock.kernels.control import Body, Branch, Repeat

_ENDLESS = 2**63 - 1
_WINDOW_WRITES = ("put_slice", "put_select", "put_along_axis", "combine_along_axis", "index_add", "add_rows")


class Lowering:
    """`metas` and `views` start with the inputs, and gain each value that is lowered, inside blocks too."""

    def __init__(
        self,
        backend: Backend,
        metas: dict[Value, TensorMeta],
        views: dict[Value, Strided],
        fixed: Collection[Buffer],
    ) -> None:
        self._backend, self._metas, self._views, self._fixed = backend, metas, views, set(fixed)
        self._open_loops = 0
        # For reports: those inside the blocks.
        self.window_writes: list[WindowWrite] = []

    def lower(self, nodes: Iterable[Node], loops: LoopCollector) -> None:
        for node in nodes:
            definition, loops.node = node.definition, node
            if isinstance(definition, BlockOp):
                lowered = (self._loop if definition.repeats else self._branch)(node, loops)
                outputs = output_metas(node, self._metas)
            else:
                outputs, attributes = node.infer(self._metas)
                if node.at_bind:
                    lowered = as_list(lower_contents(loops, outputs[0]))
                else:
                    views = {slot: [self._views[each] for each in node.inputs[slot]] for slot in node.inputs}
                    arguments = definition.as_argument(outputs), *definition.arguments(views)
                    lowered = as_list(definition.lower(loops, *arguments, **attributes))
            for value, meta, view in zip(node.outputs, outputs, lowered, strict=True):
                # Guards make the two shapes equal, but later nodes must see the one that `infer_meta` gave.
                self._metas[value] = meta
                self._views[value] = Strided(view.buffer, meta.shape, view.strides, view.offset)

    def _captured(self, node: Node, loops: LoopCollector) -> list[Strided]:
        return [loops.in_memory(self._views[value]) for value in node.inputs.get("Input", ())]

    def _block(
        self, node: Node, name: str, arguments: Sequence[Strided], inner: LoopCollector
    ) -> list[Strided]:
        flow: Dataflow = node.blocks[name].flow
        enter_block(node, name, self._metas)
        self._views.update(zip(flow.feeds.values(), arguments, strict=True))
        literals = (self._views[value].buffer for value in flow.constants)
        inner.fixed.update(each for each in literals if inner.repeats or each in self._fixed)
        self.lower(flow.nodes, inner)
        inner.node = node
        return [self._views[value] for value in flow.fetches]

    def _branch(self, node: Node, loops: LoopCollector) -> list[Strided]:
        definition, captured = node.definition, self._captured(node, loops)
        assert isinstance(definition, BranchOp)
        (choice,) = node.inputs[definition.inputs[0].name]
        selector = loops.in_memory(loops.map(definition.branch_number, self._views[choice]))
        # In a loop, a tensor that some branch passes on is updated like a carried value, so that a branch
        # which changes a window of it, or nothing, need not copy the rest.
        kept = {}
        for position, argument in _passed_on(node).items() if self._open_loops else ():
            kept[position] = buffer = Buffer(captured[argument].shape, captured[argument].dtype)
            loops.initialize(buffer, captured[argument])
            captured[argument] = buffer.whole()
        outputs: list[Buffer] = []
        bodies, reads = [], [selector.buffer, *kept.values()]
        for name in definition.branch_names(len(node.blocks)):
            arguments = node.attributes[name].taken(captured)
            inner = loops.for_block([each.buffer for each in arguments if each.buffer in loops.fixed])
            results = self._block(node, name, arguments, inner)
            outputs = outputs or [
                kept.get(n) or Buffer(each.shape, each.dtype) for n, each in enumerate(results)
            ]
            fresh = dict(zip(outputs, results, strict=True))
            updated = {buffer: fresh.pop(buffer) for buffer in kept.values()}
            body, read = self._body(name, loops, inner, fresh, updated)
            bodies.append(body)
            reads += read
        loops.call(
            Branch(
                result=outputs[0],
                accumulator=INT64,
                bodies=bodies,
                reads=list(dict.fromkeys(reads)),
                writes=outputs,
                selector=selector,
            )
        )
        return [each.whole() for each in outputs]

    def _loop(self, node: Node, loops: LoopCollector) -> list[Strided]:
        """The condition of a `while` is carried like the other values, and comes first as in the body."""
        (name,), views = node.blocks, self._views
        captured, steering = self._captured(node, loops), len(node.inputs.get("Cond", ()))
        scanned = [_sliceable(loops, views[each]) for each in node.inputs.get("Scanned", ())]
        slices = {Buffer(each.shape[1:], each.dtype): each for each in scanned}
        first = [views[each] for slot in ("Cond", "Carried") for each in node.inputs.get(slot, ())]
        carried = [Buffer(each.shape, each.dtype) for each in first]
        count = scanned[0].shape[0] if scanned else _ENDLESS

        inner = loops.for_block([each.buffer for each in captured], repeats=True)
        arguments = [*(each.whole() for each in (*carried[steering:], *slices)), *captured]
        self._open_loops += 1
        results = self._block(node, name, arguments, inner)
        self._open_loops -= 1
        yielded = {Buffer(each.shape, each.dtype): each for each in results[len(carried) :]}
        stacked = {each: Buffer((count, *each.shape), each.dtype).whole() for each in yielded}
        body, read = self._body(name, loops, inner, yielded, dict(zip(carried, results, strict=False)))

        for source, buffer in zip(first, carried, strict=True):
            loops.initialize(buffer, source)
        writes = [*carried, *(each.buffer for each in stacked.values())]
        used = {buffer: whole for buffer, whole in slices.items() if buffer in read}
        reads = [*carried, *(used[each].buffer if each in used else each for each in read)]
        loops.call(
            Repeat(
                result=writes[0],
                accumulator=INT64,
                bodies=[body],
                reads=list(dict.fromkeys(reads)),
                writes=writes,
                count=count,
                condition=carried[0] if steering else None,
                reverse=node.attributes.get("reverse", False),
                slices=used | stacked,
            )
        )
        return [each.whole() for each in writes[steering:]]

    def _body(
        self,
        name: str,
        outer: LoopCollector,
        inner: LoopCollector,
        results: Mapping[Buffer, Strided],
        carried: Mapping[Buffer, Strided],
    ) -> tuple[Body, list[Buffer]]:
        """Ends a block that writes each view to its buffer. Also returns what it reads from outside."""
        hoisted = [item for item in inner.work if item.result in inner.fixed]
        outer.adopt(hoisted)
        inner.work = [item for item in inner.work if item.result not in inner.fixed]
        own_buffer = claimer(inner)
        updates = {
            own_buffer(new): old for old, new in carried.items() if not (new.buffer is old and new.is_whole)
        }
        targets = {}
        for target, view in results.items():
            targets[own_buffer(view)] = target
            if view.buffer in carried:  # If the old value is copied first, the new one can overwrite it.
                inner.work.insert(0, inner.work.pop())
        work = needed(inner.work, {*updates, *targets})
        made = {buffer for item in work for buffer in item.results}
        read = list(dict.fromkeys(buffer for item in work for buffer in item.reads if buffer not in made))
        inputs = list(dict.fromkeys([*read, *carried]))
        shapes = {buffer: buffer.shape for buffer in targets}
        routine = Routine(work, inputs, shapes, updates, self._backend, owns_updates=True)
        self.window_writes += routine.window_writes
        owners = {buffer: targets.get(owner, owner) for buffer, owner in routine.memory.owners.items()}
        return Body(name, routine.kernels, owners | targets, routine.memory.lifetimes), read


def _passed_on(node: Node) -> dict[int, int]:
    """The outputs that some branch makes by changing at most windows of an input, and those inputs.

    Both are by position. Any pairing of equal shapes would be correct, but these save a copy.
    """
    outputs: dict[int, int] = {}
    taken: set[int] = set()
    for name, plan in node.blocks.items():
        positions = node.attributes[name].taken(range(len(node.inputs["Input"])))
        origins = {value: (value, at) for value, at in zip(plan.flow.feeds.values(), positions, strict=True)}
        for each in plan.flow.nodes:
            origins |= {result: origins[base] for result, base in _bases(each) if base in origins}
        for position, value in enumerate(plan.flow.fetches):
            if value in origins and position not in outputs:
                argument, at = origins[value]
                is_alike = (value.meta.shape, value.meta.dtype) == (argument.meta.shape, argument.meta.dtype)
                if is_alike and at not in taken:
                    outputs[position] = at
                    taken.add(at)
    return outputs


def _bases(node: Node) -> Iterable[tuple[Value, Value]]:
    """Each output that can take over the memory of an input, with that input."""
    if isinstance(node.definition, BranchOp):
        return [(node.outputs[each], node.inputs["Input"][at]) for each, at in _passed_on(node).items()]
    slot = "X" if node.type in (*RESHAPING, *_WINDOW_WRITES) else "Carried"
    return zip(node.outputs, node.inputs.get(slot, ()), strict=False)


def _sliceable(loops: LoopCollector, view: Strided) -> Strided:
    """The tensor in memory, with each slice along its first axis in row-major order."""
    has_whole_slices = view.take_axes(range(1, view.rank)).is_contiguous
    return loops.in_memory(view if has_whole_slices else loops.contiguous(view))


def claimer(loops: LoopCollector) -> Callable[[Strided], Buffer]:
    """Ends the lowering. The function gives each result a buffer of its own, which is a copy if need be."""
    unclaimed = {buffer for item in loops.work for buffer in item.results} - loops.fixed
    # Every run must write the results, so the copies that make them are never prepacked or hoisted.
    loops.fixed = set()

    def own_buffer(view: Strided) -> Buffer:
        buffer = view.buffer if view.buffer in unclaimed and view.is_whole else loops.copy(view).buffer
        unclaimed.discard(buffer)
        return buffer

    return own_buffer


def needed(work: Sequence[Loop | NodeCall], buffers: set[Buffer]) -> list[Loop | NodeCall]:
    """Removes the dead work, such as a value that was lowered only for its shape."""
    kept = []
    for item in reversed(work):
        if item.node.is_guard or not buffers.isdisjoint(item.results):
            kept.append(item)
            buffers.update(item.reads)
    return kept[::-1]
