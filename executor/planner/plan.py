"""A plan: the steps that a run takes. `report/explained.py` adds the ways to show one."""

from dataclasses import dataclass

from oarlock.executor.compiler.segment import Segment
from oarlock.executor.dataflow import Dataflow, Node, Transform, Value
from oarlock.executor.planner.passes.schedule import is_copy
from oarlock.graph.errors import origin_of


@dataclass(eq=False, repr=False)
class Plan:
    """The dataflow after the last pass, and its nodes as `steps` in running order."""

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

    @property
    def fixed(self) -> set[Value]:
        """The values from which some segment, here or in a block, may keep what it has prepacked."""
        found = {value for segment in self.segments for value in segment.fixed}
        for step in self.steps:
            if isinstance(step, Node):
                for name, plan in step.blocks.items():
                    passed, inner = (
                        zip(plan.flow.feeds.values(), step.passed_to(name), strict=True),
                        plan.fixed,
                    )
                    found.update(value for argument, value in passed if argument in inner)
        return found

    def require_strict(self) -> None:
        """Raises for any CPU fallback, and any copy that is not that of a feed or a fetch."""
        violations = []
        for plan in self._with_blocks():
            violations += [
                f"{node.type} (added at {origin_of(node)}) falls back to the CPU, "
                f"since {node.fallback_reason}"
                for node in plan.flow.nodes
                if node.fallback_reason
            ]
            violations += [
                f"{each.var} is copied from {each.source} to {each.target} for {each.op}.{each.slot}"
                f"{f' {where}' if (where := each.nesting.describe()) else ''}, since {each.reason}"
                for each in plan.flow.transforms
                if each.kind == "place"
                and each.op != "fetch"
                and not (each.var in self.flow.feeds and each.source.is_host)
            ]
        if violations:
            raise RuntimeError("\n  ".join(["the plan is not strict:", *violations]))
