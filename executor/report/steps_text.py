"""The `steps` section of a printed plan, in which rows that repeat are printed once."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from oarlock.executor.dataflow import Node, Value
from oarlock.executor.report.folding import FEW_ROWS, merged, runs, without_numbers
from oarlock.executor.report.memory import arena_bytes
from oarlock.executor.report.summary import KernelSummary, NodeSummary, PlanSummary, SegmentSummary
from oarlock.executor.report.table import Row
from oarlock.executor.report.wording import (
    abridged,
    counted,
    format_keys,
    format_sources,
    layer_name,
    plural,
)
from oarlock.executor.report.writes import segment_writes
from oarlock.graph.errors import SourceLine
from oarlock.graph.ir.views import Buffer
from oarlock.graph.layer_paths import layer_path, without_indices
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Block

# A random key takes a few scalar instructions. Each kernel that draws repeats them from the last key that
# was stored, so their number would tell apart kernels that do the same work.
_NEXT_KEY = "next_key"
_LONGEST_NAME = 46
_GRADIENT = " (grad)"
# A dot between names, and not one in a range such as `{0..11}`.
_DOT = re.compile(r"(?<!\.)\.(?!\.)")


@dataclass
class _Entry:
    """A step, a kernel or a note, with those that are listed under it."""

    number: str
    text: str
    inner: Sequence["_Entry"] = ()
    # What must be equal for two entries to be printed as one. By default that is their text.
    work: Hashable = None
    # Only a kernel, or a step of one op, has the rest.
    ops: Sequence[str] = ()
    layer: str = ""
    key: str = ""
    sources: Sequence[SourceLine] = ()
    results: str = ""
    # If it is work that is done for each parameter in turn: what all such kernels do.
    phase: str = ""
    # The number of the last kernel that it stands for.
    last: str = ""

    def __post_init__(self) -> None:
        self.identity: Hashable = (
            self.work or self.text,
            self.phase,
            *(each.identity for each in self.inner),
        )
        self.last = self.last or self.number

    def with_inner(self) -> Iterator["_Entry"]:
        yield self
        for each in self.inner:
            yield from each.with_inner()


class StepsText:
    """`is_folded` tells whether the `rows` leave anything out."""

    def __init__(self, summary: PlanSummary, expand: bool) -> None:
        self._symbols, self._expand = summary.symbols, expand
        # Most tensors have the type of many others.
        self._described = functools.cache(lambda meta: str(summary.symbols.meta(meta)))
        steps = [step for each in summary.with_blocks() for step in each.steps]
        kernels = sum(len(step.all_kernels()) for step in steps if isinstance(step, SegmentSummary))
        is_long = len(steps) + kernels > FEW_ROWS
        self._folds, self.is_folded = is_long and not expand, False
        entries = self._steps(summary)
        everything = [each for entry in entries for each in entry.with_inner()]
        # A long list says once what most of its rows would repeat.
        keys = Counter(each.key for each in everything if each.key)
        files = Counter(
            PurePath(line.filename).name for each in everything for line in each.sources if line.line
        )
        self._usual_key, self._usual_file = (
            counts.most_common(1)[0][0] if is_long and counts else "" for counts in (keys, files)
        )
        self.rows = list(self._rows([entries], "", ""))
        if self._usual_key:
            lines = f" and lines are in {self._usual_file}" * bool(self._usual_file)
            self.rows.insert(0, (f"(kernels are {self._usual_key}{lines}, unless a row says otherwise)",))

    def _rows(self, repeats: Sequence[Sequence[_Entry]], indent: str, prefix: str) -> Iterator[Row]:
        """Prints lists of equal entries as one. Layers are named from `prefix` on, if they start with it."""
        start = 0
        for phase, members in itertools.groupby(repeats[0], lambda entry: entry.phase):
            entries = list(members)
            if self._folds and phase and len(entries) > 3:
                self.is_folded = True
                kinds = counted(op for each in entries for op in dict.fromkeys(each.ops))
                yield entries[0].number, f"{indent}{plural(len(entries), 'kernel')} {phase}: {kinds}"
            else:
                yield from self._runs(
                    [each[start : start + len(entries)] for each in repeats], indent, prefix
                )
            start += len(entries)

    def _runs(self, repeats: Sequence[Sequence[_Entry]], indent: str, prefix: str) -> Iterator[Row]:
        first = repeats[0]
        identities = [each.identity for each in first] if self._folds else range(len(first))
        for run in runs(identities, [each.layer for each in first]):
            start, period, times, more = run
            if times == 1:
                yield from self._entry([each[start] for each in repeats], indent, prefix)
                continue
            self.is_folded = True
            end = run.end - more
            bodies = [each[at : at + period] for each in repeats for at in range(start, end, period)]
            shared = _shared_layer(bodies)
            span = f"{first[start].number} to {first[end - 1].last}"
            yield "", f"{indent}{times:,} times{f', in {shared}' * bool(shared)} ({span}):"
            for alike in zip(*bodies, strict=True):
                yield from self._entry(alike, indent + "| ", shared)
            if more:
                last = _shared_layer([each[end : run.end] for each in repeats], like=shared)
                again = f"{first[start].number} to {first[start + more - 1].last} once more"
                span = f"{first[end].number} to {first[run.end - 1].last}"
                yield "", f"{indent}then {again}{f', in {last}' * bool(last)} ({span})"

    def _entry(self, alike: Sequence[_Entry], indent: str, prefix: str) -> Iterator[Row]:
        entry, layer = alike[0], merged(each.layer for each in alike)
        if prefix and layer.startswith(prefix):
            layer = "." + layer.removeprefix(prefix).removeprefix(".")
        elif prefix and layer.startswith((start := prefix.partition("{")[0]) + "{"):
            layer = layer.removeprefix(start)
        lines = format_sources(entry.sources)
        if lines.startswith(f"{self._usual_file}:"):
            lines = lines.removeprefix(self._usual_file)
        if not entry.key:
            yield entry.number, indent + entry.text
        elif self._usual_key:
            unusual = " ".join(word for word in entry.key.split() if word not in self._usual_key.split())
            key = f" ({unusual})" * bool(unusual)
            yield entry.number, indent + entry.text, layer, lines, entry.results + key
        else:
            yield entry.number, indent + entry.text, layer, entry.key, lines, entry.results
        if entry.inner:
            yield from self._rows([each.inner for each in alike], indent + "  ", prefix)

    def _steps(self, summary: PlanSummary) -> list[_Entry]:
        return [
            self._segment(summary, step) if isinstance(step, SegmentSummary) else self._node(summary, step)
            for step in summary.steps
        ]

    def _node(self, summary: PlanSummary, step: NodeSummary) -> _Entry:
        node = step.node
        if (transform := summary.transforms.get(node)) and transform.kind == "place":
            route = f"{transform.source} -> {transform.target}"
            work = route, without_numbers(transform.var), self._type(node.outputs[0])
            return _Entry(step.number, f"copy {transform.var}, {route}", work=work)
        results = abridged((f"{value.variable}: {self._type(value)}" for value in node.outputs), most=2)
        name = node.type + _why_on_host(summary, [node])
        inner = []
        if step.blocks and node.uncompiled_reason:
            inner.append(_Entry("", f"driven by the host, since {node.uncompiled_reason}"))
        for title, block in step.blocks.items():
            inner.append(_Entry("", f"{title}:{' no steps' * (not block.steps)}", inner=self._steps(block)))
        key = str(node.key or node.place)
        return _Entry(
            step.number,
            name,
            inner,
            (name, key, self._work(node)),
            ops=[node.type],
            layer=_layer_cell(node),
            key=key,
            sources=[node.source],
            results=results,
            phase=_phase(node),
        )

    def _segment(self, summary: PlanSummary, step: SegmentSummary) -> _Entry:
        segment, kernels = step.segment, step.all_kernels()
        counts = f"{plural(len(segment.nodes), 'op')} in {plural(len(kernels), 'kernel')}"
        heading = f"segment on {segment.place}: {counts}"
        if (arena := arena_bytes(step, self._symbols)) != 0:
            heading += f", arena {self._symbols.format_bytes(arena, None if self._expand else 3)}"
        in_place = {each.result for each in step.specialization.window_writes if each.why_copied is None}
        computed = {node for each in kernels for node in each.kernel.nodes}
        inlined = {node for each in kernels for node in each.kernel.constants}
        rest = [node for node in segment.nodes if node not in computed]
        notes = {
            "worked out on the host, once for each set of shapes": counted(
                node.type for node in rest if node.at_bind
            ),
            "inlined constants": counted(node.type for node in rest if node in inlined and not node.at_bind),
            "need no kernel": counted(node.type for node in rest if node not in inlined and not node.at_bind),
            **dict(segment_writes(step, self._symbols)),
        }
        inner = self._kernels(summary, step, step.kernels, in_place)
        inner += (_Entry("", f"{title}: {listed}") for title, listed in notes.items() if listed)
        return _Entry(step.number, heading, inner=inner)

    def _kernels(
        self,
        summary: PlanSummary,
        step: SegmentSummary,
        kernels: Sequence[KernelSummary],
        in_place: set[Buffer],
    ) -> list[_Entry]:
        if not self._folds:
            return [self._kernel(summary, step, each, in_place) for each in kernels]

        def only_op(each: KernelSummary) -> object:
            is_alone = len(each.kernel.nodes) == 1 and not each.bodies and not each.is_prepacking
            return (each.kernel.main, *each.kernel.ops) if is_alone else each.number

        listed = [each for each in kernels if set(each.kernel.ops) != {_NEXT_KEY}]
        entries = []
        # The kernels of one op, such as those that pad a convolution's input, share a row.
        for _, group in itertools.groupby(listed, only_op):
            *earlier, entry = parts = [self._kernel(summary, step, each, in_place) for each in group]
            if earlier and not entry.phase:
                text, work = f"{entry.text}, in {len(parts)} kernels", tuple(each.identity for each in parts)
                parts = [replace(entry, number=parts[0].number, text=text, work=work)]
            entries += parts
        self.is_folded |= len(entries) < len(kernels)
        if keys := len(kernels) - len(listed):
            entries.append(
                _Entry("", f"not listed: {plural(keys, 'kernel')} of {_NEXT_KEY}, for random numbers")
            )
        return entries

    def _kernel(
        self, summary: PlanSummary, step: SegmentSummary, each: KernelSummary, in_place: set[Buffer]
    ) -> _Entry:
        kernel = each.kernel
        nodes = [node for node in kernel.nodes if node.type != _NEXT_KEY] or kernel.nodes
        ops = [op for op in kernel.ops if op != _NEXT_KEY] or kernel.ops
        main = nodes[0] if kernel.main.type == _NEXT_KEY else kernel.main
        name = counted(ops, " + ")
        if (
            self._folds
            and len(name) > _LONGEST_NAME
            and (start := name[: _LONGEST_NAME - 3].rpartition(" + ")[0])
        ):
            name, self.is_folded = f"{start} + ...", True
        name += kernel.algorithm_note
        name += " (once for these weights)" * each.is_prepacking + _why_on_host(summary, nodes)
        # A call's own result is not listed if a fused epilogue consumes it.
        written = dict.fromkeys(kernel.writes[1:] if kernel.call and kernel.nest else kernel.writes)
        results = counted(
            "a window of " * (buffer in in_place) + self._described(TensorMeta(buffer.shape, buffer.dtype))
            for buffer in written
        )
        key = format_keys(step.segment.place.backend, [node for node in nodes if not node.blocks])
        inner = [
            _Entry(
                "",
                f"{block}:{' no kernels' * (not kernels)}",
                inner=self._kernels(summary, step, kernels, in_place),
            )
            for block, kernels in each.bodies
        ]
        constants = tuple(_comparable(dict(node.attributes)) for node in kernel.constants)
        work = name, key, results, constants, tuple(map(self._work, nodes))
        phase = "that run once for these weights" if each.is_prepacking else _phase(main)
        return _Entry(
            each.number,
            name,
            inner,
            work,
            ops=ops,
            layer=_layer_cell(main),
            key=key,
            sources=[node.source for node in nodes],
            results=results,
            phase=phase,
        )

    def _type(self, value: Value) -> str:
        return self._described(value.meta)

    def _work(self, node: Node) -> Hashable:
        """Equal for ops that do the same to tensors of the same shapes, in repeats of the same layer."""
        # The line of an imported op is its node's number, in a "file" whose name is in angle brackets.
        source = node.source.filename if node.source.filename.startswith("<") else node.source
        return (
            node.type,
            node.role,
            source,
            without_indices(layer_path(node)) or without_numbers(node.layer),
            _comparable(dict(node.attributes)),
            tuple(self._type(value) for _, value in node.reads()),
            tuple(map(self._type, node.outputs)),
        )


def _comparable(attribute: Any) -> Hashable:
    """An array is compared by its type, as a weight is. A block's kernels are compared as inner entries."""
    if isinstance(attribute, dict):
        return tuple((name, _comparable(each)) for name, each in attribute.items())
    if isinstance(attribute, tuple | list):
        return tuple(map(_comparable, attribute))
    if isinstance(attribute, np.ndarray):
        return attribute.shape, attribute.dtype
    return None if isinstance(attribute, Block) else repr(attribute)


def _phase(node: Node) -> str:
    return "that update state" if node.role == "optimize" else ""


def _layer_cell(node: Node) -> str:
    layer = layer_name(node)
    return layer + _GRADIENT if layer and node.role == "backward" else layer


def _shared_layer(bodies: Sequence[Sequence[_Entry]], like: str = "") -> str:
    """How most layers of the repeats start: up to their first range of indices, or as deep as `like`."""
    everything = ([each for entry in body for each in entry.with_inner()] for body in bodies)
    names = (merged(each.layer for each in alike) for alike in zip(*everything, strict=True))
    if like:
        depth = len(_DOT.split(like))
        starts = Counter(".".join(_DOT.split(name.removesuffix(_GRADIENT))[:depth]) for name in names if name)
    else:
        starts = Counter(name[: name.index("}") + 1] for name in names if "}" in name)
    return starts.most_common(1)[0][0] if starts else ""


def _why_on_host(summary: PlanSummary, nodes: list[Node]) -> str:
    if any(node.fallback_reason for node in nodes):
        return " (CPU fallback)"
    is_guarded = not summary.plan.flow.place.is_host and any(node.device == "cpu" for node in nodes)
    return " (device_guard)" * is_guarded
