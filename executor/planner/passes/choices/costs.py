"""What it costs to transform a value, as a number that compares with the cost for any other value."""

import math

from oarlock.executor.dataflow import Dataflow, Value
from oarlock.graph.sizes import ExampleSizes, is_static

# A fixed value is transformed once, and the result is kept. It is taken to serve this many runs.
RUNS = 1000


class TransformCosts:
    """Calling it gives the bytes that a transform of a value reads in `RUNS` runs."""

    def __init__(self, flow: Dataflow) -> None:
        self._example, self._fixed = ExampleSizes(), flow.unwritten()
        for node in flow.nodes:
            reads = (value for slot, value in node.reads() if slot.use != "metadata")
            if self._fixed.issuperset(reads) and not node.definition.has_side_effects:
                self._fixed.update(each for each in node.outputs if is_static(each.meta.shape))

    def __call__(self, value: Value) -> int:
        # An example may be too small for a deep model, whose images would then shrink to nothing.
        elements = math.prod(max(self._example(size), 1) for size in value.meta.shape)
        return elements * value.meta.dtype.itemsize * (1 if value in self._fixed else RUNS)
