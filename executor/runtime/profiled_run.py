"""Running a plan's steps under the profiler, with each transform shown beneath the op that it is for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from oarlock.executor.compiler.segment import Segment
from oarlock.executor.dataflow import Node
from oarlock.executor.planner.passes.transforms import InsertedNode
from oarlock.executor.profiler.events import Recording
from oarlock.executor.runtime.segment_step import SegmentStep
from oarlock.executor.runtime.steps import KernelStep, Step
from oarlock.kernels.context import Array

# A step, and the numbers of the arrays that are dead after it.
Entry = tuple[Step, list[int]]


@dataclass
class _Group:
    """The steps of one top-level event: an op and its transforms, a segment, or transforms alone."""

    owner: Node | Segment | str
    before: list[Entry] = field(default_factory=list)
    own: Entry | None = None
    after: list[Entry] = field(default_factory=list)


class ProfiledRun:
    def __init__(self, planned: Sequence[Node | Segment], entries: Sequence[Entry]) -> None:
        self._groups: list[_Group] = []
        for step, entry in zip(planned, entries, strict=True):
            owner = step.serves if isinstance(step, InsertedNode) else step
            if not self._groups or self._groups[-1].owner != owner:
                self._groups.append(_Group(owner))
            group = self._groups[-1]
            if step is owner:
                group.own = entry
            else:
                (group.after if group.own else group.before).append(entry)

    def run(self, arrays: list[Array], recording: Recording) -> None:
        for group in self._groups:
            owner = group.owner
            if group.own is None:
                # A fetch, a write-back, or a transform for an op that is fused or runs later.
                with recording.event(owner if isinstance(owner, str) else _lone_name(owner), "op"):
                    _run_transforms(group.before, arrays, recording)
                continue
            step, dead = group.own
            if isinstance(step, SegmentStep):
                step.run_profiled(arrays, recording)
                _free(arrays, dead)
            else:
                _run_op(group, arrays, recording)


def _lone_name(owner: Node | Segment) -> str:
    assert isinstance(owner, Node)
    return f"prepare_data for {owner.type}"


def _run_op(group: _Group, arrays: list[Array], recording: Recording) -> None:
    assert group.own is not None
    step, dead = group.own
    assert isinstance(step, KernelStep)
    node = step.node
    instance = node.outputs[0].variable if node.outputs else ""
    with recording.event(node.type, "op", instance=instance, source=str(node.source)):
        with recording.event("prepare_data", "phase"):
            _run_transforms(group.before, arrays, recording)
            inputs, metas = step.prepare_data(arrays)
        with recording.event("infer_shape", "phase"):
            outputs, attributes = node.infer(metas)
        # The time of an op with blocks is that of the ops inside them.
        with recording.event(
            "compute", "phase" if node.blocks else "compute", None if node.blocks else step.context
        ):
            step.compute(arrays, inputs, metas, outputs, attributes)
        if step.check:
            with recording.event("check_nan_inf", "phase"):
                step.check(arrays)
        _free(arrays, dead)
        if group.after:
            with recording.event("cast_results", "phase"):
                _run_transforms(group.after, arrays, recording)


def _run_transforms(entries: Sequence[Entry], arrays: list[Array], recording: Recording) -> None:
    for step, dead in entries:
        if isinstance(step, KernelStep):
            with recording.event(step.node.type, "op", step.context):
                step.run(arrays)
        else:  # The context reports a copy itself.
            step.run(arrays)
        _free(arrays, dead)


def _free(arrays: list[Array], dead: list[int]) -> None:
    for number in dead:
        arrays[number] = None
