"""Turns a group of loops into the one loop nest that a back end compiles."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from oarlock.executor.compiler.fusion import Group, Space
from oarlock.executor.compiler.loops import Loop
from oarlock.executor.dataflow import Node, Value
from oarlock.graph.ir.formula import Expression
from oarlock.graph.ir.views import Buffer
from oarlock.graph.sizes import Size
from oarlock.kernels.compiler import Access, Check, FusedKernel, Instruction, LoopNest, Store


@dataclass(eq=False)
class PlannedKernel(FusedKernel):
    """A kernel with the `nodes` that it computes, which `ops` names, and the `constants` inlined into it.

    `main` is the node that does most of the work. A profile gives the kernel's time to that node's layer.
    """

    main: Node = field(kw_only=True)
    nodes: list[Node] = field(default_factory=list)
    constants: list[Node] = field(default_factory=list)

    @property
    def algorithm_note(self) -> str:
        """What follows the names of its ops in a report."""
        return f" ({self.call.algorithm})" if self.call and self.call.algorithm else ""


def _main_node(group: Group) -> Node:
    """That of the call, or else the one with the longest formulas among the loops with the most axes."""
    if group.head or len(group.loops) == 1:
        return group.members[0].node
    rank, weights = max(len(loop.shape) for loop in group.loops), dict[Node, int]()
    for loop in group.loops:
        if len(loop.shape) == rank:
            weights[loop.node] = weights.get(loop.node, 0) + len(loop.parts)
    return max(weights, key=weights.__getitem__)


def _named_kernel(group: Group) -> PlannedKernel:
    head = [group.head.node] if group.head else []
    with_own_loop = {*head, *(loop.node for loop in group.loops)}
    kernel = PlannedKernel([], group.head.call if group.head else None, None, main=_main_node(group))
    constant_values: set[Value] = set()
    for node in dict.fromkeys([*head, *(node for loop in group.loops for node in loop.ops)]):
        operands = (value for slot, value in node.reads() if slot.use in ("data", "scalar"))
        if node not in with_own_loop and (node.at_bind or constant_values.issuperset(operands)):
            kernel.constants.append(node)
            constant_values.update(node.outputs)
        else:
            kernel.nodes.append(node)
            # The loops of a branch or a loop only move values to where its own kernel wants them.
            kernel.ops.append("copy" if node.blocks and node not in head else node.type)
    return kernel


def build_kernel(group: Group, stored: Collection[Buffer]) -> FusedKernel:
    """The kernel for a group. It writes to memory only those results of loops that are in `stored`."""
    kernel = _named_kernel(group)
    call = kernel.call
    if call is not None:
        kernel.reads += [operand.buffer for operand in call.operands]
        kernel.writes += group.members[0].results
    if group.space is not None:
        builder = _NestBuilder(group.space)
        for loop in group.loops:
            builder.add(loop, loop.result in stored)
        kernel.nest = nest = builder.finish(keep_columns=call is not None)
        loads = (each.detail for each in nest.instructions if each.kind in ("load", "gather"))
        kernel.reads += filter(None, (nest.accesses[number].buffer for number in loads))
        kernel.writes += filter(None, (nest.accesses[store.access].buffer for store in nest.stores))
    return kernel


class _NestBuilder:
    def __init__(self, space: Space) -> None:
        self._space = space
        # Dictionaries number their keys, so that equal instructions, accesses and sizes appear once.
        self._instructions: dict[Instruction, int] = {}
        self._accesses: dict[Access, int] = {}
        self._sizes: dict[Size, int] = {}
        self._checks: list[Check] = []
        self._stores: list[Store] = []
        self._results: dict[Buffer, int] = {}

    def _access(self, loop: Loop, access: Access) -> int:
        return self._accesses.setdefault(self._space.embed(loop, access), len(self._accesses))

    def _detail(self, loop: Loop, part: Expression) -> Any:
        if isinstance(part.detail, Access):
            return self._access(loop, part.detail)
        if part.kind == "size":
            return self._sizes.setdefault(part.detail, len(self._sizes))
        if part.kind == "check":
            self._checks.append(Check(part.detail, loop.node.explain))
            return len(self._checks) - 1
        return repr(part.detail) if part.kind == "constant" else None

    def add(self, loop: Loop, is_stored: bool) -> None:
        numbers: dict[int, int] = {}
        for part in loop.parts:
            if part.kind == "load" and part.detail.buffer in self._results:
                numbers[id(part)] = self._results[part.detail.buffer]
            else:
                operands = tuple(numbers[id(operand)] for operand in part.operands)
                instruction = Instruction(part.kind, part.dtype, operands, self._detail(loop, part))
                numbers[id(part)] = self._instructions.setdefault(instruction, len(self._instructions))
        self._results[loop.result] = value = numbers[id(loop.formula)]
        if is_stored:
            per_element = not loop.reduced and len(loop.shape) == len(self._space.shape)
            offset, valid = (numbers[id(part)] for part in loop.scatter) if loop.scatter else (None, None)
            target = self._access(loop, loop.target)
            self._stores.append(Store(target, value, per_element, offset, valid, loop.combine))

    def finish(self, keep_columns: bool) -> LoopNest:
        """Merges neighbouring axes that every access walks as one. An epilogue keeps its last axis apart."""
        shape, reduced = self._space
        axes: list[tuple[int, Size]] = []
        for axis, size in enumerate(shape):
            merges = (
                axis > 0
                and (axis in reduced) == (axis - 1 in reduced)
                and not (keep_columns and axis == len(shape) - 1)
                and all(access.strides[axis - 1] == access.strides[axis] * size for access in self._accesses)
            )
            axes.append((axis, axes.pop()[1] * size if merges else size))
        return LoopNest(
            shape=tuple(size for _, size in axes) or (1,),
            reduced=tuple(axis in reduced for axis, _ in axes) or (False,),
            accesses=[
                each._replace(strides=tuple(each.strides[axis] for axis, _ in axes) or (0,))
                for each in self._accesses
            ],
            sizes=list(self._sizes),
            checks=self._checks,
            instructions=tuple(self._instructions),
            stores=tuple(self._stores),
        )
