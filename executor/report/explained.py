"""`static.plan`, and the plan that it returns, which can explain itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from oarlock.executor.planner.names import (
    check_feed_shape,
    fed_variable,
    fetched_variables,
    require_program,
)
from oarlock.executor.planner.passes.precision import as_precision
from oarlock.executor.planner.pipeline import is_compiled, plan_block
from oarlock.executor.planner.plan import Plan
from oarlock.executor.report.as_graph import plan_graph
from oarlock.executor.report.memory import LiveTensor, Memory, peak_memory, peaks
from oarlock.executor.report.summary import PlanSummary, summarize
from oarlock.executor.report.text import plan_text
from oarlock.graph.dump.as_networkx import as_networkx
from oarlock.graph.dump.notebook import mime_bundle
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import HOST, Place, as_place
from oarlock.graph.program import Program
from oarlock.graph.sizes import Size
from oarlock.graph.support.locks import cached_property


class ExplainedPlan(Plan):
    """Print it for a report, pass it to `static.dump` for a drawing, or query `to_networkx()`."""

    @cached_property
    def summary(self) -> PlanSummary:
        """The steps with their fused kernels. It is made on first use, since it fuses every segment."""
        return summarize(self)

    @property
    def memory(self) -> dict[Place, Memory]:
        """What a run holds on each place at its peak."""
        return peak_memory(self.summary)

    @property
    def peak_bytes(self) -> Size:
        """The peak on the plan's own place: an int if all sizes are known, else a formula in the feeds'."""
        return self.memory[self.flow.place].peak

    @property
    def live_at_peak(self) -> dict[Place, list[LiveTensor]]:
        """The tensors that make up each place's peak, from the largest."""
        example = self.summary.symbols.example
        return {
            place: sorted(
                (tensor for part in parts.values() for tensor in part.tensors),
                key=lambda tensor: -example(tensor.bytes),
            )
            for place, parts in peaks(self.summary).items()
        }

    def text(self, *, expand: bool = False) -> str:
        """The report that `print` shows. With `expand`, nothing that repeats is folded or left out."""
        return plan_text(self.summary, expand)

    def to_networkx(self) -> Any:
        """The plan as an acyclic `networkx.MultiDiGraph` of its ops, transforms, inputs and fetches."""
        return as_networkx(plan_graph(self.summary))

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return mime_bundle(plan_graph(self.summary))


def plan(
    program: Program,
    place: Place | str,
    fetch_list: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    mode: str = "compiled",
    precision: Any = "float32",
    strict: bool = False,
) -> ExplainedPlan:
    """What an executor would do for NumPy feeds and results. `shapes` turns symbols into numbers."""
    block = require_program(program).global_block()
    feeds = {
        name: replace(variable.meta, place=HOST) for name, variable in block.vars.items() if variable.is_data
    }
    for name, shape in (shapes or {}).items():
        variable = fed_variable(block, name)
        check_feed_shape(variable, tuple(shape))
        feeds[variable.name] = TensorMeta(
            tuple(shape), variable.dtype, place=HOST, lod_level=variable.lod_level
        )
    fetches = fetched_variables(block, fetch_list)
    result = plan_block(
        block, as_place(place), feeds, fetches, HOST, is_compiled(mode), precision=as_precision(precision)
    )
    if strict:
        result.require_strict()
    return ExplainedPlan(result.flow, result.steps, result.compiled)
