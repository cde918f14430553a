"""The `peak memory` section of a printed plan: each part of each place, and the layers that fill it."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from oarlock.executor.report.folding import grouped, merged, without_numbers
from oarlock.executor.report.memory import LiveTensor, Peak, peaks
from oarlock.executor.report.summary import PlanSummary
from oarlock.executor.report.symbols import total
from oarlock.executor.report.table import Row
from oarlock.executor.report.wording import counted, format_bytes, format_sources, plural
from oarlock.graph.layer_paths import format_path, without_indices
from oarlock.graph.sizes import EXAMPLE_SIZE, Size

_MOST_OWNERS = 8
# The layers are grouped at the finest depth at which those that are listed hold this share of the bytes.
_SHARE_LISTED = 0.8
# The owners of a part are not listed if it holds less than this share of its place's peak.
_SMALLEST_SHARE = 0.02


class _Owner(NamedTuple):
    name: str
    tensors: list[LiveTensor]


class MemoryText:
    """`is_folded` tells whether the `rows` leave out any layer."""

    def __init__(self, summary: PlanSummary, expand: bool) -> None:
        self._summary, self._example, self._expand = summary, summary.symbols.example, expand
        self.is_folded = False
        self.rows = list(self._rows())

    def _rows(self) -> Iterator[Row]:
        has_symbols = False
        for place, all_parts in peaks(self._summary).items():
            parts = {name: part for name, part in all_parts.items() if part.bytes != 0}
            peak = total(part.bytes for part in parts.values())
            has_symbols |= not isinstance(peak, int)
            size = "about " * (not isinstance(peak, int)) + self._bytes(peak)
            if len(parts) == 1:
                ((name, part),) = parts.items()
                size += f", all {name}{self._when(name, part)}"
            yield str(place), size
            for name, part in parts.items():
                if len(parts) > 1:
                    yield "", f"  {name:6}  {self._bytes(part.bytes)}{self._when(name, part)}"
                if self._expand or self._example(part.bytes) >= _SMALLEST_SHARE * self._example(peak):
                    yield from self._owners(part)
        if has_symbols:
            hint = f"{self._summary.hints.shapes} to see numbers"
            yield (f"({self._example_of_a_name()}shares take open sizes to be {EXAMPLE_SIZE}; {hint})",)

    def _when(self, name: str, part: Peak) -> str:
        is_obvious = name == "arrays" and part.at == "1" and len(self._summary.steps) == 1
        return f", fullest at {part.at}" if part.at and not is_obvious else ""

    def _example_of_a_name(self) -> str:
        for name, value in self._summary.plan.flow.feeds.items():
            for axis, size in enumerate(value.meta.shape):
                if str(size) == f"{name}.{axis}":
                    return f"{size} is axis {axis} of {name}; "
        return ""

    def _owners(self, part: Peak) -> Iterator[Row]:
        held = self._weight(part.tensors)
        whole = max(held, part.bytes if isinstance(part.bytes, int) else 0, 1)

        def row(weight: int, *cells: str) -> Row:
            return "", f"    {weight / whole:4.0%}", *cells

        owners = self._grouped(part.tensors)
        listed = owners if self._expand or len(owners) <= _MOST_OWNERS + 1 else owners[:_MOST_OWNERS]
        for name, tensors in listed:
            yield row(self._weight(tensors), name, self._total(tensors), self._largest_kind(tensors))
        if rest := [tensor for _, tensors in owners[len(listed) :] for tensor in tensors]:
            self.is_folded = True
            yield row(self._weight(rest), "the rest", self._total(rest), plural(len(rest), "tensor"))
        if whole - held >= max(_SMALLEST_SHARE * whole, 2):
            yield row(whole - held, "gaps and padding", format_bytes(whole - held), "")

    def _grouped(self, tensors: list[LiveTensor]) -> list[_Owner]:
        """From the owner that holds the most. Repeats of a layer that hold the same are one owner."""
        for depth in range(max((len(each.path) for each in tensors), default=0) or 1, 0, -1):
            held: dict[str, list[LiveTensor]] = {}
            for each in tensors:
                held.setdefault(_owner_name(each, depth), []).append(each)
            owners = [_Owner(*each) for each in held.items()]
            if not self._expand:
                owners = [
                    _Owner(
                        merged(sorted((each.name for each in alike), key=lambda name: (len(name), name))),
                        [tensor for each in alike for tensor in each.tensors],
                    )
                    for alike in grouped(owners, _identity)
                ]
            owners.sort(key=lambda owner: -self._weight(owner.tensors))
            listed = sum(self._weight(each.tensors) for each in owners[:_MOST_OWNERS])
            if self._expand or listed >= _SHARE_LISTED * self._weight(tensors):
                break
        return owners

    def _weight(self, tensors: Sequence[LiveTensor]) -> int:
        return sum(self._example(each.bytes) for each in tensors)

    def _total(self, tensors: Sequence[LiveTensor]) -> str:
        return self._bytes(total(each.bytes for each in tensors), most_terms=1)

    def _bytes(self, size: Size, most_terms: int = 3) -> str:
        return self._summary.symbols.format_bytes(size, None if self._expand else most_terms)

    def _largest_kind(self, tensors: Sequence[LiveTensor]) -> str:
        """The type of tensor that takes the most, the ops that make those, and how many others there are."""
        most = max(grouped(tensors, lambda each: str(each.meta)), key=self._weight)
        text = counted(str(each.meta) for each in most)
        if ops := Counter(each.op + " (grad)" * (each.role == "backward") for each in most if each.op):
            text += " prepacked for " if most[0].part == "state" else " from "
            text += ", ".join([*(op for op, _ in ops.most_common(2)), *["..."] * (len(ops) > 2)])
        return text + f"; {len(tensors) - len(most):,} more" * (len(tensors) > len(most))


def _owner_name(tensor: LiveTensor, depth: int) -> str:
    """Outside any layer, a tensor goes by its variable or by the line that makes it."""
    name = format_path(tensor.path[:depth]) or tensor.layer or tensor.variable
    return name or format_sources(filter(None, [tensor.source])) or tensor.op


def _identity(owner: _Owner) -> Hashable:
    first = owner.tensors[0]
    name = (
        without_indices(tuple(owner.name.split(".")))
        if first.layer or not first.variable
        else without_numbers(owner.name)
    )
    return name, frozenset(Counter(str(each.meta) for each in owner.tensors).items())
