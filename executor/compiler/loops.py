"""Collects the loops that ops lower to. Each is one formula or reduction, not yet fused."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from oarlock.executor.dataflow import Node
from oarlock.graph.dtypes import BOOL, BYTES, FLOAT64, HALVES, INT32, INT64, UINT8, DType
from oarlock.graph.ir.calls import Call, Capabilities, Pack
from oarlock.graph.ir.formula import Expression, constant
from oarlock.graph.ir.narrow import Narrow
from oarlock.graph.ir.views import Buffer, Strided, row_major_strides
from oarlock.graph.layouts import channels_last, inverse
from oarlock.graph.sizes import Shape, Size, SizeValues, broadcast_shapes, degree, is_static, product
from oarlock.kernels.compiler import Access
from oarlock.kernels.control import Control

# A formula of scalars and positions up to this size is repeated in each reader instead of being stored.
_MOST_INLINED = 40
_FEW_ELEMENTS = 1 << 17


@dataclass(eq=False)
class Loop:
    """Writes `formula` to `target` at each point of `shape`, which has no axis of size 1.

    A leaf's `detail` is its `Access`; one with no strides at all is the same at every point.
    """

    node: Node
    shape: Shape
    formula: Expression
    target: Access
    reduced: tuple[int, ...] = ()
    # For a scatter: the element offset and whether it is valid, and the reduction that combines the formula
    # with the element in memory.
    scatter: tuple[Expression, Expression] | None = None
    combine: str = "assign"
    # The tensor that this loop copies to the front of the result, before later loops write a window of that.
    base: Strided | None = None
    # False where several loops write one buffer, so that no reader can share a kernel with them.
    is_sole_writer: bool = True
    ops: list[Node] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.parts = walk(self.formula, *(self.scatter or ()))

    @property
    def result(self) -> Buffer:
        assert self.target.buffer is not None
        return self.target.buffer

    @property
    def results(self) -> Sequence[Buffer]:
        return [self.result]

    @property
    def reads(self) -> list[Buffer]:
        return [part.detail.buffer for part in self.parts if part.kind in ("load", "gather")]

    @property
    def sizes(self) -> Iterator[Size]:
        """Every size, stride and offset that it uses."""
        yield from self.shape
        for detail in (self.target, *(part.detail for part in self.parts)):
            yield from (*detail.strides, detail.offset) if isinstance(detail, Access) else [detail]

    @property
    def has_check(self) -> bool:
        return any(part.kind == "check" for part in self.parts)

    def substituted(self, change: Callable[[Expression], Expression | None]) -> "Loop":
        """The same loop, with `change(part)` in place of each part for which that is not None."""
        scatter = self.scatter and (
            substituted(self.scatter[0], change),
            substituted(self.scatter[1], change),
        )
        return replace(self, formula=substituted(self.formula, change), scatter=scatter)


@dataclass(eq=False)
class NodeCall:
    """A call of a built-in kernel, and the node that was lowered to it."""

    node: Node
    call: Call

    @property
    def result(self) -> Buffer:
        return self.call.result

    @property
    def results(self) -> Sequence[Buffer]:
        return self.call.writes if isinstance(self.call, Control) else [self.result]

    @property
    def reads(self) -> list[Buffer]:
        return [operand.buffer for operand in self.call.operands]

    @property
    def sizes(self) -> Iterator[Size]:
        return (size for each in self.call.operands for size in (*each.shape, *each.strides, each.offset))


def walk(*roots: Expression) -> list[Expression]:
    """Each part once, after its operands."""
    parts: dict[int, Expression] = {}
    for root in roots:
        _visit(root, parts)
    return list(parts.values())


def _visit(part: Expression, parts: dict[int, Expression]) -> None:
    if id(part) not in parts:
        for operand in part.operands:
            _visit(operand, parts)
        parts[id(part)] = part


def access_of(view: Strided, shape: Shape, with_buffer: bool = True) -> Access:
    stretched = view if view.shape == shape else view.broadcast_to(shape)
    strides = tuple([stride for stride, size in zip(stretched.strides, shape, strict=True) if size != 1])
    return Access(view.buffer if with_buffer else None, strides if any(strides) else (), view.offset)


def _order_in_memory(view: Strided) -> Sequence[int]:
    """The memory order of a view that only permutes a whole buffer's outer axes. Otherwise row-major."""
    order = [axis for axis in range(view.rank) if view.shape[axis] == 1]
    step: Size = 1
    while (
        inner := next(
            (axis for axis in range(view.rank) if axis not in order and view.strides[axis] == step), None
        )
    ) is not None:
        order.insert(0, inner)
        step = step * view.shape[inner]
    keeps_rows = view.rank and view.strides[-1] == 1 and view.shape[-1] != 1
    return (
        order
        if keeps_rows and len(order) == view.rank and step == product(view.buffer.shape)
        else range(view.rank)
    )


def _positioned(formula: Expression, view: Strided, shape: Shape) -> Expression:
    """`formula`, with `position()` made the element's number in the buffer of `view`."""
    if "position" not in [part.kind for part in walk(formula)]:
        return formula
    position = Expression("position", INT64, detail=access_of(view, shape, with_buffer=False))
    return substituted(
        formula, lambda part: position if part.kind == "position" and not part.detail else None
    )


def substituted(formula: Expression, change: Callable[[Expression], Expression | None]) -> Expression:
    """`formula`, with `change(part)` in place of each part for which that is not None."""
    rebuilt: dict[int, Expression] = {}
    for part in walk(formula):
        operands = [rebuilt[id(operand)] for operand in part.operands]
        if (changed := change(part)) is not None:
            rebuilt[id(part)] = changed
        elif any(new is not old for new, old in zip(operands, part.operands, strict=True)):
            rebuilt[id(part)] = Expression(part.kind, part.dtype, *operands, detail=part.detail)
        else:
            rebuilt[id(part)] = part
    return rebuilt[id(formula)]


class LoopCollector:
    """Implements `graph.ir.loops.Loops` for one segment. `node` is the op that is being lowered."""

    node: Node

    def __init__(self, backend: Capabilities, fixed: Iterable[Buffer] = ()) -> None:
        self.backend = backend
        # The fixed inputs, and what is computed from them alone.
        self.fixed = set(fixed)
        # Whether it collects a block, and whether that is the body of a loop.
        self._is_block = self.repeats = False
        # The packed form of each matrix, which all its matmuls share.
        self._packed: dict[tuple[type[Pack], Strided, DType | None], Buffer] = {}
        # For each buffer that has a narrow form: the view of it that the form describes, and the form.
        self._narrow_forms: dict[Buffer, tuple[Strided, Narrow]] = {}
        # The shape of the loop that wrote each buffer, element by element in row-major order.
        self._spaces: dict[Buffer, Shape] = {}
        self._comparisons: dict[Buffer, tuple[Callable[..., Expression], Sequence[Strided]]] = {}
        self.work: list[Loop | NodeCall] = []
        self._inlined: dict[Buffer, tuple[Expression, list[Node]]] = {}
        # For an inlined buffer from `widen`: the part of its formula that loads the narrow element.
        self._narrow_loads: dict[Buffer, Expression] = {}
        self._stored: dict[Buffer, Buffer] = {}
        # Copies that all their readers share, such as a convolution and its gradients.
        self._shared: dict[Hashable, Strided] = {}
        self._undefined: set[Buffer] = set()
        # For the result of each window write: its base, and the function that writes the window into a view.
        self._window_writes: dict[Buffer, tuple[Strided, Callable[[Strided], None]]] = {}

    def for_block(self, fixed: Iterable[Buffer], repeats: bool = False) -> "LoopCollector":
        """A collector for a block of the current node. Its work on `fixed` buffers is for `adopt`."""
        inner = LoopCollector(self.backend, fixed)
        inner._is_block, inner.repeats, inner._packed = True, repeats, dict(self._packed)
        # A block may read the narrow form of a weight that was widened outside it.
        for buffer, (view, form) in self._narrow_forms.items():
            if form.values.buffer in self.fixed:
                inner._narrow_forms[buffer] = view, (stored := form.map_views(self.in_memory))
                inner.fixed.update(each.buffer for each in stored.views if each.buffer in self.fixed)
        return inner

    def adopt(self, hoisted: Sequence[Loop | NodeCall]) -> None:
        """Takes over work that has moved out of a block."""
        self.work += hoisted
        writers: dict[Buffer, list[Loop | NodeCall]] = {}
        for item in hoisted:
            writers[item.result] = [*writers.pop(item.result, ()), item]
            if isinstance(item, NodeCall) and isinstance(item.call, Pack):
                self._packed[type(item.call), item.call.matrix, item.call.left_dtype] = item.result
        for each in writers.values():
            self._fix_if_possible(each)

    def initialize(self, carried: Buffer, first: Strided) -> None:
        """Copies the first value into a buffer that a loop then updates."""
        self._write(first, carried.whole(), is_base=first.is_whole)

    def _element(self, view: Strided, shape: Shape) -> Expression:
        if (stub := self._narrow_loads.get(view.buffer)) is not None:
            load = self._element(replace(view, buffer=stub.detail.buffer), shape)
            return substituted(self._inlined[view.buffer][0], lambda part: load if part is stub else None)
        if view.buffer in self._inlined:
            return _positioned(self._inlined[view.buffer][0], view, shape)
        return Expression("load", view.dtype, detail=access_of(view, shape))

    def _ops(self, operands: Sequence[Strided]) -> list[Node]:
        inlined = (
            node
            for each in operands
            if each.buffer in self._inlined
            for node in self._inlined[each.buffer][1]
        )
        return list(dict.fromkeys([*inlined, self.node]))

    def _append(
        self, shape: Shape, formula: Expression, target: Strided, operands: Sequence[Strided], **options: Any
    ) -> None:
        squeezed = tuple(size for size in shape if size != 1)
        loop = Loop(
            self.node, squeezed, formula, access_of(target, shape), ops=self._ops(operands), **options
        )
        self.work.append(loop)
        if loop.is_sole_writer:
            self._fix_if_possible([loop])
            if not loop.reduced and target.is_whole:
                self._spaces[target.buffer] = squeezed

    def _fix_if_possible(self, writers: Sequence[Loop | NodeCall]) -> None:
        """Marks the buffer of `writers` fixed if all that they read is, unless it is far larger than that."""
        reads, result = {buffer for each in writers for buffer in each.reads}, writers[0].result
        if not reads or not self.fixed.issuperset(reads):
            return
        # A block may not run, and then its checks must not fail.
        if self._is_block and any(isinstance(each, Loop) and each.has_check for each in writers):
            return
        shapes = (size for each in (result, *reads) for size in each.shape)
        if not is_static([*shapes, *(size for each in writers for size in each.sizes)]):
            # Hoisted work is bound with the rest, so its sizes need not be known. It runs even if the loop
            # does not, so it may not grow faster than what it reads.
            degrees = [degree(product(each.shape)) for each in (result, *reads)]
            if self.repeats and degrees[0] <= max(degrees[1:]):
                self.fixed.add(result)
        else:
            kept, sources = (
                sum(math.prod(SizeValues({}).of(each.shape)) for each in side) for side in ([result], reads)
            )
            # A quantized weight is meant to stay small, so a wide copy lasts no longer than a run.
            is_quantized = any(each.dtype in BYTES for each in reads) and result.dtype.itemsize > 2
            if kept <= (sources // 4 if is_quantized and not self.repeats else 2 * sources) + _FEW_ELEMENTS:
                self.fixed.add(result)

    def _in_shape(self, operand: Strided, shape: Shape, finer: Shape) -> Strided | None:
        """The operand viewed in the `finer` shape. A comparison is recomputed there, so it is not stored."""
        if (
            operand.buffer in self._comparisons
            and operand.is_whole
            and operand.shape == shape == operand.buffer.shape
        ):
            formula, compared = self._comparisons[operand.buffer]
            split = [each.broadcast_to(shape).reshaped(finer) for each in compared]
            if None not in split:
                return self.map(formula, *filter(None, split), shape=finer)
        return operand.broadcast_to(shape).reshaped(finer)

    def is_fixed(self, view: Strided) -> bool:
        return view.buffer in self.fixed and is_static((*view.shape, *view.strides, view.offset))

    def note_narrow_form(self, result: Strided, form: Narrow) -> Strided:
        self._narrow_forms[result.buffer] = result, form
        return result

    def narrow_form(self, view: Strided) -> Narrow | None:
        if view.buffer not in self._narrow_forms:
            return None
        wide, form = self._narrow_forms[view.buffer]
        return form.as_viewed(wide, view)

    def _finer_shape(self, operands: Sequence[Strided], shape: Shape) -> Shape | None:
        """The shape in which one of the operands was written, if that splits axes which `shape` has whole."""
        squeezed = [size for size in shape if size != 1]
        for operand in operands:
            space = self._spaces.get(operand.buffer, ())
            if (
                len(space) > len(squeezed) > 0
                and space[-1] == squeezed[-1]
                and operand.shape == shape
                and operand.is_whole
            ):
                return space
        return None

    def _coarser(self, operand: Strided, shape: Shape) -> Strided | None:
        """The operand in the shape in which it was written, if that has fewer axes than `shape`."""
        space = self._spaces.get(operand.buffer, ())
        is_coarser = 0 < len(space) < sum(size != 1 for size in shape)
        return operand.reshaped(space) if is_coarser and operand.is_whole and operand.shape == shape else None

    def map(
        self, formula: Callable[..., Expression], *operands: Strided, shape: Shape | None = None
    ) -> Strided:
        if shape is None:
            shape = broadcast_shapes(*(operand.shape for operand in operands))
        if (finer := self._finer_shape(operands, shape)) is not None:
            # If this loop runs in its producer's shape, the two can be fused.
            split = [self._in_shape(operand, shape, finer) for operand in operands]
            if None not in split:
                return self.reshape(self.map(formula, *filter(None, split), shape=finer), shape)
        element = formula(*(self._element(operand, shape) for operand in operands))
        if element.dtype in HALVES and len(operands) == 1 and (written := self._coarser(operands[0], shape)):
            # A cast to 16 bits is usually for a call, so it is its producer that it can fuse with.
            return self.reshape(self.map(formula, written), shape)
        result = Buffer(shape, element.dtype).whole()
        if element.dtype == BOOL:
            self._comparisons[result.buffer] = (formula, operands)
        parts = walk(element)
        varies = any(
            part.kind == "check" or (isinstance(part.detail, Access) and part.detail.strides)
            for part in parts
        )
        if varies or max(len(parts), len(self._ops(operands))) > _MOST_INLINED or 0 in shape:
            self._append(shape, _positioned(element, result, shape), result, operands)
        else:
            self._inlined[result.buffer] = (element, self._ops(operands))
        return result

    def widen(self, formula: Callable[..., Expression], narrow: Strided, *scalars: Strided) -> Strided:
        source = narrow.buffer
        if source in self.fixed or source in self._inlined:
            return self.map(formula, narrow, *scalars)
        # The result has the offsets of the source, so any view of it is also a view of the source.
        stub = Expression("load", narrow.dtype, detail=Access(source, (), 0))
        element = formula(stub, *(self._element(each, ()) for each in scalars))
        result = Buffer(source.shape, element.dtype)
        self._inlined[result], self._narrow_loads[result] = (element, self._ops(scalars)), stub
        if source in self._spaces:
            self._spaces[result] = self._spaces[source]
        return replace(narrow, buffer=result)

    def copy(self, source: Strided) -> Strided:
        """Copies the elements into a new row-major buffer."""
        result = Buffer(source.shape, source.dtype).whole()
        # The copy walks the source in the order in which that was written, so it can fuse with the producer.
        order = _order_in_memory(source)
        walked = source.take_axes(order)
        self._append(walked.shape, self._element(walked, walked.shape), result.take_axes(order), [source])
        return result

    def in_memory(self, view: Strided) -> Strided:
        if view.buffer in self._inlined and view.buffer not in self._stored:
            self._stored[view.buffer] = self.copy(view.buffer.whole()).buffer
        return replace(view, buffer=self._stored.get(view.buffer, view.buffer))

    def reduce(self, kind: str, operand: Strided, axes: Sequence[int], wide: bool = False) -> Strided:
        order = channels_last(len(operand.shape))
        if order and operand.is_contiguous_in(order) and not operand.is_contiguous:
            # A channels-last image is reduced in memory order, so that the innermost loop reads adjacent
            # elements and can fuse with the loop that wrote them.
            moved = [order.index(axis % len(order)) for axis in axes]
            return self._reduce(kind, operand.take_axes(order), moved, wide).take_axes(inverse(order))
        return self._reduce(kind, operand, axes, wide)

    def _reduce(self, kind: str, operand: Strided, axes: Sequence[int], wide: bool) -> Strided:
        widens_bytes = wide and operand.dtype in BYTES
        shape, dtype = operand.shape, INT32 if widens_bytes else FLOAT64 if wide else operand.dtype
        reduced = {axis % len(shape) for axis in axes if shape[axis] != 1}
        if not reduced and kind == "sum_of_squares":
            return self.map(lambda element: element.astype(dtype) * element.astype(dtype), operand)
        if not reduced:
            return self.map(lambda element: element.astype(dtype), operand) if widens_bytes else operand
        result = Buffer(
            tuple(1 if axis in reduced else size for axis, size in enumerate(shape)), dtype
        ).whole()
        space = self._spaces.get(operand.buffer)
        if space and operand.is_whole and space != tuple(size for size in shape if size != 1):
            rows = range(len(space) - 1)
            if rows and space[-1] == shape[-1] == product(result.shape) and len(shape) - 1 not in reduced:
                # The columns are the same in the producer's shape, where the two loops can be fused.
                totals = self._reduce(kind, self.reshape(operand, space), rows, wide)
                return self.reshape(totals, result.shape)
            # No later loop can fuse with the producer, so they keep their own shape and fuse with this one.
            del self._spaces[operand.buffer]
        loop_axes = [axis for axis, size in enumerate(shape) if size != 1]
        element = self._element(operand, shape)
        formula = Expression(kind, dtype, element.astype(dtype) if widens_bytes else element)
        self._append(shape, formula, result, [operand], reduced=tuple(map(loop_axes.index, sorted(reduced))))
        return result

    def reshape(self, operand: Strided, shape: Shape) -> Strided:
        return operand.reshaped(shape) or Strided(
            self.contiguous(operand).buffer, shape, row_major_strides(shape)
        )

    def once(self, make: Callable[..., Strided], *arguments: Hashable) -> Strided:
        if (make, arguments) not in self._shared:
            self._shared[make, arguments] = make(self, *arguments)
        return self._shared[make, arguments]

    def contiguous(self, operand: Strided) -> Strided:
        return operand if operand.is_contiguous else self.once(LoopCollector.copy, operand)

    def gather(self, source: Strided, index: Strided, stride: Size) -> Strided:
        shape = broadcast_shapes(source.shape, index.shape)
        row, result = self._element(index, shape), Buffer(shape, source.dtype).whole()
        access = access_of(self.in_memory(source), shape)
        formula = Expression("gather", source.dtype, row * constant(stride, INT64), row >= 0, detail=access)
        self._append(shape, formula, result, [index])
        return result

    def look_up(self, table: Strided, index: Strided) -> Strided:
        source = self.in_memory(self.contiguous(table))
        access = Access(source.buffer, (), source.offset)
        return self.map(
            lambda byte: Expression(
                "gather", table.dtype, byte.astype(UINT8), constant(True, BOOL), detail=access
            ),
            index,
        )

    def assemble(self, target: Buffer, pieces: Sequence[tuple[Strided, Strided]]) -> Strided:
        for number, (source, window) in enumerate(pieces):
            # The other pieces are appended to a first one that fills the front of the target.
            is_front = window.offset == 0 and window.is_contiguous and window.shape == source.shape
            self._write(source, window, is_base=number == 0 and is_front and source.is_whole)
        if pieces:
            self._fix_if_possible(self.work[-len(pieces) :])
        else:
            self._undefined.add(target)
        return target.whole()

    def _write(self, source: Strided, window: Strided, is_base: bool = False) -> None:
        element = self._element(source, window.shape)
        base = source if is_base and source.buffer not in self._inlined else None
        self._append(window.shape, element, window, [source], base=base, is_sole_writer=False)

    def _changed(self, base: Strided, write: Callable[[Strided], None]) -> Strided:
        """A copy of `base` that `write` then changes. `in_place.py` leaves the copy out where it can."""
        result = Buffer(base.shape, base.dtype).whole()
        if base.buffer not in self._undefined:
            self._write(base, result, is_base=True)
        write(result)
        self._window_writes[result.buffer] = (base, write)
        return result

    def overwrite(self, base: Strided, window: Callable[[Strided], Strided], updates: Strided) -> Strided:
        first = len(self.work)
        write = self._nested_write(base, window, updates)
        result = self._changed(base, write or (lambda target: self._write(updates, window(target))))
        if not any(isinstance(each, Loop) and each.scatter for each in self.work[first:]):
            self._fix_if_possible(self.work[first:])
        return result

    def _nested_write(
        self, base: Strided, window: Callable[[Strided], Strided], updates: Strided
    ) -> Callable[[Strided], None] | None:
        """If `updates` is the window's old contents with a smaller window changed, writes only that one.

        `x[i, j] = y` is such a pair of writes.
        """
        if not updates.is_whole or updates.buffer not in self._window_writes:
            return None
        inner, write = self._window_writes[updates.buffer]
        old = window(base).reshaped(inner.shape)
        if old is None or access_of(old, inner.shape) != access_of(inner, inner.shape):
            return None

        def write_inner(target: Strided) -> None:
            part = window(target).reshaped(inner.shape)
            if part is None:
                self._write(updates, window(target))
            else:
                write(part)

        return write_inner

    def scatter(
        self,
        kind: str,
        base: Strided,
        view: Callable[[Strided], tuple[Strided, Size]],
        index: Strided,
        updates: Strided,
    ) -> Strided:
        def write(target: Strided) -> None:
            rows, stride = view(target)
            operands, shape = [rows, index, updates], updates.shape
            if (finer := self._finer_shape([updates], shape)) is not None:
                split = [each.broadcast_to(shape).reshaped(finer) for each in operands]
                if None not in split:
                    operands, shape = list(filter(None, split)), finer
            row, element = (self._element(each, shape) for each in operands[1:])
            scatter = (row * constant(stride, INT64), row >= 0)
            self._append(
                shape, element, operands[0], operands[1:], scatter=scatter, combine=kind, is_sole_writer=False
            )

        return self._changed(base, write)

    def call(self, call: Call) -> Strided:
        if isinstance(call, Pack):
            packed = self._packed.setdefault((type(call), call.matrix, call.left_dtype), call.result)
            if packed is not call.result:
                return packed.whole()
        self.work.append(item := NodeCall(self.node, call.map_operands(self.in_memory)))
        if call.writes_whole_result:
            self._fix_if_possible([item])
        return call.result.whole()
