"""The result of a comparison, as data and as text."""

import dataclasses
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.executor.comparison.records import Difference, LayerError, by_layer, median_error
from oarlock.executor.report.wording import counted, format_sources, plural
from oarlock.graph.errors import printable

_MOST_LAYERS, _FEWEST_LAYERS, _MOST_OUTPUTS, _LONGEST_NAME = 24, 6, 6, 56
_TOP_LEVEL = "(top level)"
_ROLES = {"forward": "forward", "backward": "gradients", "optimize": "updates"}
_CAUSES = {
    "op": "its inputs do not account for that",
    "rounding": "no op is at fault: rounding errors grow or are magnified here, and reach a result",
    "fusion": "it agrees if the values before it are stored too, so the fault is in what is fused with it",
}


@dataclass(frozen=True, repr=False)
class Comparison:
    """It is true if the two ways agree. Each pair has the first executor's, and then the other's."""

    ways: tuple[str, str]
    # Every write that both sides compute, in the program's order; the fetched ones; and those of state.
    variables: Sequence[Difference] = ()
    outputs: Sequence[Difference] = ()
    updates: Sequence[Difference] = ()
    first: Difference | None = None
    # If `first` is the result of a branch or a loop: the comparison of the block in which it begins.
    inside: "Comparison | None" = None
    # In that comparison: which block it is, such as "true_block" or "iteration 3".
    block: str = ""
    # How many writes only one side computes, since a rewrite has replaced their ops on the other.
    hidden: int = 0
    # If the run raised on one side only, its error. Nothing is compared then.
    failures: tuple[Exception | None, Exception | None] = (None, None)

    @property
    def agrees(self) -> bool:
        return self.first is None and self.failures == (None, None)

    def __bool__(self) -> bool:
        return self.agrees

    def layers(self, depth: int | None = None) -> list[LayerError]:
        """In the program's order. With `depth`, a layer at that depth includes those inside it."""
        return by_layer(self.variables, depth)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, in which a number that is not finite is a string."""
        layers = [
            {"layer": row.layer, "variables": len(row.variables), "error": row.error, "median": row.median}
            for row in self.layers()
        ]
        inside = None if self.inside is None else self.inside.to_dict()
        whole = {"agrees": self.agrees, **vars(self), "inside": inside, "layers": layers}
        return {name: _plain(each) for name, each in whole.items()}

    def text(self, depth: int | None = None) -> str:
        """With `depth`, the table has every layer down to that depth. Otherwise it fits a screen."""
        if depth is not None and depth < 1:
            raise ValueError(f"depth must be at least 1, but it is {depth!r}")
        lines = [f"{self.ways[0]} against {self.ways[1]}: they {'agree' if self.agrees else 'differ'}"]
        for way, failure in zip(self.ways, self.failures, strict=True):
            if failure is not None:
                raised = textwrap.indent(f"{type(failure).__name__}: {failure}", "  ")
                return "\n".join([*lines, "", f"only {way} fails:", raised])
        lines += self._counts()
        if self.first is not None:
            lines += ["", "first difference:", *_described(self.first)]
        largest, inner = self, self.inside
        while inner is not None and inner.first is not None:
            lines += ["", f"inside it, in {inner.block}:", *_described(inner.first)]
            largest, inner = max(largest, inner, key=lambda each: len(each.variables)), inner.inside
        if self.outputs or self.updates:
            lines += ["", *self._ends()]
        if self.variables:
            heading = "error by layer" if largest is self else f"error by layer in {largest.block}"
            lines += ["", *_layer_table(heading, largest._rows(depth))]
        return "\n".join(lines)

    __repr__ = text

    def _counts(self) -> Iterator[str]:
        beyond = sum(each.exceeds for each in self.variables)
        hidden = f"; {self.hidden:,} more exist on one side only" if self.hidden else ""
        yield f"  {plural(len(self.variables), 'variable')} compared, {beyond:,} beyond tolerance{hidden}"
        if self.agrees and beyond:
            first = next(each for each in self.variables if each.exceeds)
            yield "  those only magnify rounding: each op is right for the inputs that it got on its side"
            yield f"  the first is {_name(first)}, from {_origin(first)}"

    def _ends(self) -> list[str]:
        """The worst results, and the worst update."""
        worst = sorted(self.outputs, key=lambda each: -each.error)
        shown = [(_name(each), each) for each in worst[:_MOST_OUTPUTS]]
        if rest := worst[_MOST_OUTPUTS:]:
            shown.append((f"worst of {len(rest):,} more", rest[0]))
        if self.updates:
            update = max(self.updates, key=lambda each: each.error)
            shown.append((f"worst of {plural(len(self.updates), 'update')}: {_name(update)}", update))
        excuse = "from rounding" if self.agrees else ""
        rows = [
            (name, _number(each.error), _number(each.tolerance), excuse if each.exceeds else "")
            for name, each in shown
        ]
        return _table([("result", "error", "tolerance", ""), *rows])

    def _rows(self, depth: int | None) -> list[tuple[str, Sequence[Difference]]]:
        layers = self.layers(depth or 1)
        if depth is None:
            for deeper in range(2, 1 + max(len(each.layer_path) for each in self.variables)):
                if len(finer := self.layers(deeper)) > _MOST_LAYERS and len(layers) >= _FEWEST_LAYERS:
                    break
                layers = finer
        rows = [(each.layer or _TOP_LEVEL, each.variables) for each in layers]
        if depth is not None:
            return rows
        if len(layers) == 1 and not layers[0].path:  # A program without layers is shown by its variables.
            rows = [(_name(each), [each]) for each in self.variables]
        if len(rows) <= _MOST_LAYERS:
            return [_joined([row]) for row in rows]
        # The top level's variables come from all over the program, so they belong in no run of layers.
        top_level = [row for row in rows if row[0] == _TOP_LEVEL]
        rows = [row for row in rows if row[0] != _TOP_LEVEL]
        size = math.ceil(len(rows) / (_MOST_LAYERS - len(top_level)))
        return [*(_joined(rows[start : start + size]) for start in range(0, len(rows), size)), *top_level]


def _joined(rows: Sequence[tuple[str, Sequence[Difference]]]) -> tuple[str, Sequence[Difference]]:
    first, last = rows[0][0], rows[-1][0]
    name = f"{_short(first, 32)} to {_short(last, 32)}" if rows[1:] else _short(first)
    return name, [each for _, members in rows for each in members]


def _plain(item: Any) -> Any:
    if isinstance(item, Difference):
        item = {each.name: getattr(item, each.name) for each in dataclasses.fields(item)}
    if isinstance(item, dict):
        return {name: str(each) if name == "source" else _plain(each) for name, each in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(each) for each in item]
    if isinstance(item, Exception):
        return f"{type(item).__name__}: {item}"
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def _short(name: str, most: int = _LONGEST_NAME) -> str:
    name = printable(name)
    return name if len(name) <= most else f"...{name[3 - most :]}"


def _name(found: Difference) -> str:
    return _short(found.variable) + (f" (write {found.write} of {found.writes})" if found.writes > 1 else "")


def _op(found: Difference) -> str:
    return found.op + {"backward": " (in a gradient)", "optimize": " (in an update)"}.get(found.role, "")


def _origin(found: Difference) -> str:
    return f"{_op(found)} in {_short(found.layer)}" if found.layer else _op(found)


def _number(number: float) -> str:
    return f"{number:.1e}" if number else "0"


def _described(found: Difference) -> list[str]:
    shape, other_shape = map(list, found.shapes)
    if shape != other_shape:
        error = f"the shape is {shape} against {other_shape}"
    elif found.index is None or found.values is None:
        error = "its LoD or its row numbers differ"
    else:
        is_float = isinstance(found.values[0], float)
        one, other = (f"{each:.9g}" if is_float else str(each) for each in found.values)
        size = (
            f"{_number(found.error)}, with a tolerance of {_number(found.tolerance)}"
            if is_float
            else f"{round(found.error * math.prod(shape)):,} of {math.prod(shape):,} elements are unequal"
        )
        error = f"{size}; at {list(found.index)}, {one} against {other}"
    others = f", or one of the ops that it is merged with: {counted(found.computed_with)}"
    rows = [
        ("variable", f"{_name(found)}: {found.dtype}{shape}"),
        ("op", _op(found) + (others if found.computed_with else "")),
        ("layer", found.layer or ".".join(found.layer_path)),
        ("line", f"{format_sources([found.source])}  {found.source.text[:80]}".strip()),
        ("error", error),
        ("cause", _CAUSES[found.cause] if found.cause else ""),
    ]
    return [f"  {label:8}  {printable(text)}" for label, text in rows if text]


def _layer_table(heading: str, rows: Sequence[tuple[str, Sequence[Difference]]]) -> list[str]:
    present = {each.role for _, members in rows for each in members}
    roles = [role for role in _ROLES if role in present]
    medians = [_ROLES[role] for role in roles] if roles[1:] else ["median"]
    if roles[1:]:
        medians[0] = f"median: {medians[0]}"
    table = [(heading, "variables", "beyond", "largest", *medians)]
    for name, members in rows:
        counts = f"{len(members):,}", f"{sum(each.exceeds for each in members):,}"
        by_role = ([each for each in members if each.role == role] for role in roles)
        typical = (_number(median_error(each)) if each else "" for each in by_role)
        table.append((name, *counts, _number(max(each.error for each in members)), *typical))
    return _table(table)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first row is the heading, and the others are indented under it."""
    cells = [rows[0], *((f"  {printable(name)}", *rest) for name, *rest in rows[1:])]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in cells]
