"""A plan: the steps that a run takes, and why."""

from dataclasses import dataclass

from oarlock.executor.dataflow import Dataflow, Node, Transform
from oarlock.executor.passes.schedule import is_copy
from oarlock.executor.segments.segment import Segment


@dataclass(eq=False, repr=False)
class Plan:
    flow: Dataflow
    steps: list[Node | Segment]
    compiled: bool

    def _with_blocks(self) -> list["Plan"]:
        owned = (plan for node in self.flow.nodes for plan in node.blocks.values())
        return [self, *(each for plan in owned for each in plan._with_blocks())]

    @property
    def transforms(self) -> list[Transform]:
        """Each change of layout, dtype or place that a run makes."""
        return [transform for plan in self._with_blocks() for transform in plan.flow.transforms]

    @property
    def avoided(self) -> list[Transform]:
        """Each copy that an op's rule made needless."""
        return [transform for plan in self._with_blocks() for transform in plan.flow.avoided]

    @property
    def uncompiled(self) -> list[Node]:
        """The ops that run on reference kernels in compiled mode. Each has an `uncompiled_reason`."""
        nodes = (node for plan in self._with_blocks() for node in plan.flow.nodes)
        return [node for node in nodes if node.uncompiled_reason and not is_copy(node) and not node.blocks]

    @property
    def segments(self) -> list[Segment]:
        return [step for step in self.steps if isinstance(step, Segment)]

    def require_no_detours(self) -> None:
        """Raises for any CPU fallback, and any copy that is not that of a feed or a fetch."""
        detours = []
        for plan in self._with_blocks():
            fed = set(plan.flow.feeds) if plan is self else set()
            detours += [
                f"{node.type} (added at {node.source}) falls back to the CPU, since {node.fallback_reason}"
                for node in plan.flow.nodes
                if node.fallback_reason
            ]
            detours += [
                f"{each.var} is copied from {each.source} to {each.target} for {each.op}.{each.slot}, since {each.reason}"
                for each in plan.flow.transforms
                if each.kind == "place"
                and each.op != "fetch"
                and not (each.var in fed and each.source.is_host)
            ]
        if detours:
            raise RuntimeError("\n  ".join(["the plan is not strict:", *detours]))

    def __str__(self) -> str:
        lines = [f"plan for {self.flow.place}, {'compiled' if self.compiled else 'reference'} mode"]
        for step in self.steps:
            if isinstance(step, Segment):
                lines.append(f"segment on {step.place}")
                lines += [f"  kernel: {' + '.join(kernel.ops)}" for kernel in step.general().kernels]
            else:
                reason = step.fallback_reason or step.uncompiled_reason
                lines.append(f"{step.type} on {step.place}" + (f", since {reason}" if reason else ""))
        lines += [
            f"transform {each.var}: {each.kind} {each.source} -> {each.target} for {each.op}.{each.slot}, since {each.reason}"
            for each in self.transforms
        ]
        return "\n".join(lines)

    __repr__ = __str__
