"""A straight-line run of compiled nodes, and the choice of a specialization for the sizes at hand."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from oarlock.executor.compiler.block_shapes import has_known_contents, infer_all
from oarlock.executor.compiler.specialization import Specialization
from oarlock.executor.dataflow import Node, Value
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import Place
from oarlock.graph.size_function import SizeFunction
from oarlock.graph.sizes import (
    Guard,
    Size,
    SizeValues,
    SymbolicSize,
    is_static,
    recording_guards,
    unknown_size,
    without_common_terms,
)
from oarlock.graph.support.caches import remember

_MOST_SPECIALIZATIONS = 16


class NeedsHostDriver(Exception):
    """For these sizes, a segment's blocks cannot be bound before it is known which of them run.

    It also stands for a run in which an assumption of the blocks has failed.
    """


class _Guards:
    def __init__(self, guards: list[Guard]) -> None:
        self._differences = SizeFunction([guard.left - guard.right for guard in guards])
        self._tests = [operator.eq if guard.exact else operator.ge for guard in guards]

    def hold(self, size: SizeValues) -> bool:
        """It stops at the first that fails, since the sizes in later ones may make no sense then."""
        return not self._tests or all(
            map(operator.call, self._tests, self._differences(size), itertools.repeat(0))
        )


class Segment:
    """Nodes that run in one native call. `outputs` become new arrays, and `updates` are written in place.

    `updates` maps the name of a state variable to its (old, new) values. The `fixed` inputs are literals, and
    state that the plan does not write.

    Each size of an input that the program leaves open, and each element of an input that is read as a
    size and is no literal, is an unknown. A specialization gives each unknown a symbol or a number.
    """

    def __init__(
        self,
        place: Place,
        nodes: list[Node],
        outputs: list[Value],
        updates: dict[str, tuple[Value, Value]],
        state: Collection[Value],
        unwritten: Collection[Value],
    ) -> None:
        self.place, self.nodes, self.outputs, self.updates = place, nodes, outputs, updates
        inside = {value for node in nodes for value in node.outputs}
        reads = [(node, slot, value) for node in nodes for slot, value in node.reads() if value not in inside]
        literals = (value for node in nodes for value in node.literals())
        self.inputs = list(
            dict.fromkeys(
                [*(value for _, _, value in reads), *literals, *(old for old, _ in updates.values())]
            )
        )
        self.has_blocks = any(node.blocks for node in nodes)
        self.speculates = any(node.is_guard for node in nodes)
        self.state = {value for value in self.inputs if value in state}
        # A single number is never fixed: it may change in every run, as a learning rate does, and prepacking
        # it would save nothing.
        self.fixed = [
            value
            for value in self.inputs
            if value in unwritten
            and value.place is place
            and is_static(value.meta.shape)
            and value.meta.size != 1
        ]
        as_sizes = dict.fromkeys(value for node, slot, value in reads if node.needs_at_bind(slot, value))
        self._literal_sizes = {value for value in as_sizes if has_known_contents(value)}
        self.read_as_sizes = [value for value in as_sizes if value not in self._literal_sizes]
        self.open_sizes = [
            (value, axis)
            for value in self.inputs
            for axis, size in enumerate(value.meta.shape)
            if not isinstance(size, int)
        ]
        self._symbols: list[Size] = [unknown_size(f"{value.name}.{axis}") for value, axis in self.open_sizes]
        for value in self.read_as_sizes:
            self._symbols += value.meta.unknown_contents(value.name)
        self._given_symbols = [
            each.symbol for each in self._symbols if isinstance(each, SymbolicSize) and each.symbol
        ]
        self._specializations: dict[tuple[int | None, ...], tuple[Specialization, _Guards] | None] = {}
        # Called once, when it first has a specialization to run.
        self.when_lowered: Callable[[], None] | None = None

    def general(self) -> Specialization:
        """The specialization that assumes the least: no unknown is 1, so none is broadcast to another."""
        return self._build(self._symbols)[0]

    def specialize(self, unknowns: list[int]) -> tuple[Specialization, SizeValues]:
        """A specialization that is valid for these values of the unknowns, or the error that they cause.

        A segment with blocks raises `NeedsHostDriver` instead, since a run may never reach the op at fault.
        """
        size = SizeValues(dict(zip(self._given_symbols, unknowns, strict=True)))
        for pinned in itertools.islice(_ever_more_specific(unknowns), 2 if self.has_blocks else None):
            found = self._specializations.get(pinned, False)
            if found is False:
                sizes = [
                    symbol if pin is None else pin for symbol, pin in zip(self._symbols, pinned, strict=True)
                ]
                found = None
                # An error that depends on a symbol is reported by the last try, which has only numbers.
                can_wait = None in pinned or self.has_blocks
                with contextlib.suppress(*([ValueError, IndexError] if can_wait else [])):
                    found = self._build(sizes)
                remember(self._specializations, pinned, found, _MOST_SPECIALIZATIONS)
            if isinstance(found, tuple) and found[1].hold(size):
                notify, self.when_lowered = self.when_lowered, None
                if notify is not None:
                    notify()
                return found[0], size
        assert self.has_blocks, "a specialization without symbols has no guards"
        raise NeedsHostDriver

    def _metas(self, sizes: list[Size]) -> dict[Value, TensorMeta]:
        remaining = iter(sizes)
        metas = {
            value: TensorMeta(
                tuple(each if isinstance(each, int) else next(remaining) for each in value.meta.shape),
                value.meta.dtype,
                axis_order=value.meta.axis_order,
            )
            for value in self.inputs
        }
        for value in self._literal_sizes:
            metas[value] = replace(metas[value], contents=value.meta.contents)
        for value in self.read_as_sizes:
            metas[value] = replace(
                metas[value], contents=tuple(next(remaining) for _ in value.meta.unknown_contents(""))
            )
        return metas

    def _build(self, sizes: list[Size]) -> tuple[Specialization, _Guards]:
        """Unknowns that the shape rules assume equal are made one symbol, so that their loops can fuse."""
        metas = self._metas(sizes)
        with recording_guards() as guards:
            infer_all(self.nodes, metas)
        equal = _solve(guards, set(self._symbols))
        inputs = self._metas([equal.get(size, size) for size in sizes])
        specialization = Specialization(
            self.place, self.nodes, inputs, self.fixed, self.outputs, self.updates.values()
        )
        merged = (Guard(size, same, exact=True) for size, same in equal.items())
        return specialization, _Guards([*merged, *specialization.guards])


def _ever_more_specific(unknowns: list[int]) -> Iterator[tuple[int | None, ...]]:
    """The unknowns to pin, in the order to try: none; those up to 1, which shape rules treat apart; all."""
    yield (None,) * len(unknowns)
    yield tuple(value if value <= 1 else None for value in unknowns)
    yield tuple(unknowns)


def _solve(guards: Collection[Guard], unknowns: set[Size]) -> Mapping[Size, Size]:
    """For each unknown that is assumed to equal a number or another unknown, its representative."""
    parent: dict[Size, Size] = {}

    def root(size: Size) -> Size:
        while size in parent:
            size = parent[size]
        return size

    for guard in guards:
        sides = without_common_terms(guard.left, guard.right)
        if guard.exact and all(isinstance(side, int) or side in unknowns for side in sides):
            first, second = sorted(map(root, sides), key=lambda size: not isinstance(size, int))
            if first != second and not isinstance(second, int):
                parent[second] = first
    return {size: root(size) for size in list(parent)}
