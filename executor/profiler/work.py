"""What a kernel did: its layer, its shapes, its FLOPs and its bytes. It is worked out when a report asks.

FLOPs are those of matmuls, convolutions and attention, at two for each multiply-add. Bytes count each element
that a kernel reads once and each that it writes once, which is the least that it could move.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from oarlock.executor.compiler.nests import PlannedKernel
from oarlock.executor.dataflow import Node, Value
from oarlock.executor.report.wording import counted
from oarlock.graph.definition import OpDefinition
from oarlock.graph.ir.calls import Matmul, Pack
from oarlock.graph.ir.views import Buffer
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import Shape, Size, SizeValues, product
from oarlock.graph.support.locks import cached_property
from oarlock.kernels.compiler import LoopNest

_NO_SYMBOLS = SizeValues({})
# These read no more elements of an input than they return.
_SELECTING = ("embedding", "gather", "select", "slice", "take_rows", "take_along_axis")
_MOST_SHAPES = 2


class Cost(NamedTuple):
    """`shapes` are those of the main op's first inputs, and for a matmul as they are multiplied."""

    shapes: tuple[tuple[int, ...], ...]
    flops: int
    bytes: int


class Work(ABC):
    """One kernel at one set of sizes. It computes the `nodes`, and its time counts towards the `main` one."""

    name: str
    main: Node
    nodes: Sequence[Node]

    @abstractmethod
    def cost(self) -> Cost: ...


class OpWork(Work):
    """A call of a reference kernel, with the metas and the attributes that it was given."""

    def __init__(
        self,
        node: Node,
        metas: Mapping[Value, TensorMeta],
        outputs: list[TensorMeta],
        attributes: Mapping[str, Any],
    ) -> None:
        self.name, self.main, self.nodes = node.type, node, [node]
        if node.fallback_reason or node.uncompiled_reason:
            self.name += " (CPU fallback)" if node.fallback_reason else " (not compiled)"
        self._metas, self._outputs, self._attributes = metas, outputs, attributes

    def cost(self) -> Cost:
        node, outputs = self.main, self._outputs
        inputs = [self._metas[value] for value in _data_inputs(node)]
        # An output has no size yet if that depends on data.
        written = [(meta.size, meta.dtype.itemsize) for meta in outputs if isinstance(meta.size, int)]
        read = [(_NO_SYMBOLS(meta.size), meta.dtype.itemsize) for meta in inputs]
        if node.type in _SELECTING and written:
            read = [(min(count, written[0][0]), width) for count, width in read]
        known = [meta.shape for meta in outputs if isinstance(meta.size, int)]
        return Cost(
            _shown(map(_NO_SYMBOLS.of, _operand_shapes(node, self._metas) or known)),
            2 * _op_multiply_adds(node, self._metas, outputs, self._attributes),
            sum(count * width for count, width in (*read, *written)),
        )


class KernelFormulas:
    """A fused kernel's cost in symbolic sizes. `owners` are the buffers that use the memory of another."""

    def __init__(
        self, kernel: PlannedKernel, metas: Mapping[Value, TensorMeta], owners: Mapping[Buffer, Buffer]
    ) -> None:
        self.kernel, self._metas, self._owners = kernel, metas, owners

    @cached_property
    def name(self) -> str:
        """Its ops, without those on single numbers, which cost nothing and differ between repeated layers."""
        kernel = self.kernel
        if kernel.ops != [node.type for node in kernel.nodes]:
            return counted(kernel.ops, " + ")
        nodes = [
            node
            for node in kernel.nodes
            if node is kernel.main or any(self._metas[value].size != 1 for value in node.outputs)
        ]
        name = counted((self._part + node.type if _multiplies(node) else node.type for node in nodes), " + ")
        is_check = kernel.nest is not None and _only_checks(kernel.nest) and kernel.main.type in _SELECTING
        return f"index check for {name}" if is_check else name + kernel.algorithm_note

    @cached_property
    def _part(self) -> str:
        """Tells the work around a matmul or a convolution, such as padding an image, from the op itself."""
        call, nest = self.kernel.call, self.kernel.nest
        if isinstance(call, Pack):
            return "pack for "
        if call or nest is None or self._multiply_adds != 0:
            return ""
        return "reduction for " if any(nest.reduced) else "copy for " if _only_moves(nest) else "loop for "

    @cached_property
    def _multiply_adds(self) -> Size:
        call, nest = self.kernel.call, self.kernel.nest
        if call is not None:
            return call.multiply_adds()
        assert nest is not None
        return (
            _sums_of_products(nest) * product(nest.shape) if any(map(_multiplies, self.kernel.nodes)) else 0
        )

    @cached_property
    def _traffic(self) -> list[tuple[Size, Size, int]]:
        """For each buffer that is read, and each that is written: elements used, elements held, width."""
        call, nest = self.kernel.call, self.kernel.nest
        reads, writes = _nest_traffic(nest) if nest else ([], [])
        if call is not None:
            reads = [(buffer, count) for buffer, count in reads if buffer is not call.result]
            for view in dict.fromkeys(call.operands):
                is_packed = isinstance(call, Matmul) and call.is_packed and view is call.right
                count = product(view.shape[-2:]) if is_packed else _walked(view.shape, view.strides)
                reads.append((view.buffer, count))
            # An epilogue may overwrite the call's result while that is still in cache.
            memory = self._owners.get(call.result, call.result)
            if all(self._owners.get(buffer, buffer) is not memory for buffer, _ in writes):
                writes.append((call.result, product(call.result.shape)))
        return [*_by_buffer(reads), *_by_buffer(writes)]

    def _useful_multiply_adds(self, size: SizeValues) -> int:
        """No more than its ops need. A convolution's gradient may also multiply zeros that it has padded."""
        made, needed = size(self._multiply_adds), []
        for node in filter(_multiplies, self.kernel.nodes if made else ()):
            metas = {value: _evaluated(self._metas[value], size) for _, value in node.reads()}
            needed.append(_op_multiply_adds(node, metas, *node.infer(metas)))
        return min(made, sum(needed)) if needed else made

    def cost(self, size: SizeValues) -> Cost:
        main = self.kernel.main
        shapes = _operand_shapes(main, self._metas) or [each.shape for each in self.kernel.writes[:1]]
        return Cost(
            _shown(map(size.of, shapes)),
            2 * self._useful_multiply_adds(size),
            sum(min(size(used), size(held)) * width for used, held, width in self._traffic),
        )


class KernelWork(Work):
    def __init__(self, formulas: KernelFormulas, size: SizeValues) -> None:
        self.name, self.main, self.nodes = formulas.name, formulas.kernel.main, formulas.kernel.nodes
        self._formulas, self._size = formulas, size

    @cached_property
    def _cost(self) -> Cost:
        return self._formulas.cost(self._size)

    def cost(self) -> Cost:
        return self._cost


def _multiplies(node: Node) -> bool:
    return type(node.definition).multiply_adds is not OpDefinition.multiply_adds


def _op_multiply_adds(
    node: Node, metas: Mapping[Value, TensorMeta], outputs: list[TensorMeta], attributes: Mapping[str, Any]
) -> int:
    definition = node.definition
    arguments = definition.as_argument(outputs), *definition.arguments(node.input_metas(metas))
    return _NO_SYMBOLS(definition.multiply_adds(*arguments, **attributes))


def _evaluated(meta: TensorMeta, size: SizeValues) -> TensorMeta:
    return TensorMeta(size.of(meta.shape), meta.dtype, meta.contents and size.of(meta.contents))


def _data_inputs(node: Node) -> Collection[Value]:
    return dict.fromkeys(value for slot, value in node.reads() if slot.use == "data")


def _operand_shapes(node: Node, metas: Mapping[Value, TensorMeta]) -> list[Shape]:
    """None for a branch or a loop, whose inputs say nothing of what one of its kernels does."""
    shapes = [metas[value].shape for slot, value in node.reads() if slot.use == "data" and not node.blocks]
    for position, flag in enumerate(("transpose_x", "transpose_y") if node.type == "matmul" else ()):
        if node.attributes[flag]:
            shapes[position] = (*shapes[position][:-2], *shapes[position][-2:][::-1])
    return shapes


def _shown(shapes: Iterable[tuple[int, ...]]) -> tuple[tuple[int, ...], ...]:
    listed = list(shapes)
    return tuple([shape for shape in listed if shape] or listed[:1])[:_MOST_SHAPES]


def _walked(shape: Shape, strides: Shape) -> Size:
    """How many elements a view holds, without those that it broadcasts."""
    return product(size for size, stride in zip(shape, strides, strict=True) if stride != 0)


def _nest_traffic(nest: LoopNest) -> tuple[list[tuple[Buffer, Size]], list[tuple[Buffer, Size]]]:
    """The elements of each load and of each store. A gather or a scatter touches one for each index."""
    varies, _ = nest.dependence

    def touched(access: int, indexed: Iterable[int]) -> Iterator[tuple[Buffer, Size]]:
        buffer, strides, _ = nest.accesses[access]
        axes = {*indexed, *(axis for axis, stride in enumerate(strides) if stride != 0)}
        if buffer is not None:
            yield buffer, product(nest.shape[axis] for axis in axes)

    reads, writes = list[tuple[Buffer, Size]](), list[tuple[Buffer, Size]]()
    for number, instruction in enumerate(nest.instructions):
        if instruction.kind in ("load", "gather"):
            reads += touched(instruction.detail, varies[number])
    for store in nest.stores:
        stored = list(touched(store.access, () if store.offset is None else varies[store.offset]))
        writes += stored
        if store.combine != "assign":
            reads += stored
    return reads, writes


def _by_buffer(touched: Iterable[tuple[Buffer, Size]]) -> list[tuple[Size, Size, int]]:
    totals: dict[Buffer, Size] = {}
    for buffer, count in touched:
        totals[buffer] = totals.get(buffer, 0) + count
    return [(count, product(buffer.shape), buffer.dtype.itemsize) for buffer, count in totals.items()]


def _only_checks(nest: LoopNest) -> bool:
    return bool(nest.checks) and all(each.kind != "gather" for each in nest.instructions)


def _only_moves(nest: LoopNest) -> bool:
    kinds = (nest.instructions[store.value].kind for store in nest.stores)
    return all(kind in ("load", "gather", "constant", "where") for kind in kinds)


def _sums_of_products(nest: LoopNest) -> int:
    """How many matmuls or convolutions the nest computes, which a back end had no built-in kernel for."""
    instructions = nest.instructions

    def is_element(number: int) -> bool:
        each = instructions[number]
        return each.kind in ("load", "gather") or (each.kind == "cast" and is_element(each.operands[0]))

    terms = (instructions[each.operands[0]] for each in instructions if each.kind == "sum")
    return sum(term.kind == "multiply" and all(map(is_element, term.operands)) for term in terms)
