"""`check_nan_inf`: stopping a run at the first op whose output is not finite.

A NaN always stops the run, and so does an infinity that an op makes from finite numbers. An infinity that
the user wrote is a mask or a bound, and may be passed on: one in a constant or an attribute, and -inf in a
feed or in state. Any other infinity in an op's inputs has come from those, or the run would have stopped.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.transforms import InsertedNode
from oarlock.graph.dtypes import FLOATS, WIDE_FLOATS
from oarlock.graph.errors import op_error
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import ElementwiseOp
from oarlock.kernels.context import Array, HostArray
from oarlock.kernels.layouts import as_logical, as_memory
from oarlock.kernels.pool import POOL


def unchecked_values(flow: Dataflow, given: Collection[Value]) -> set[Value]:
    """What came from outside the run, with its transformed copies."""
    found = set(given)
    for node in flow.nodes:
        if isinstance(node, InsertedNode) and any(value in found for _, value in node.reads()):
            found.update(node.outputs)
    return found


class FiniteCheck:
    """Looks at one node's outputs, while its inputs are still alive."""

    def __init__(self, node: Node, numbers: Mapping[Value, int], unchecked: Collection[Value]) -> None:
        self._node, self._numbers, self._unchecked = node, numbers, unchecked

    def __call__(self, arrays: list[Array]) -> None:
        for output in self._node.outputs:
            if _is_finite(output, arrays[self._numbers[output]]):
                continue
            read = [value for slot, value in self._node.reads() if slot.use != "metadata"]
            on_host = {value: _on_host(value, arrays[self._numbers[value]]) for value in (*read, output)}
            with np.errstate(all="ignore"):
                if not self._is_intended(on_host[output], {value: on_host[value] for value in read}):
                    raise self._error(output, on_host)

    def _is_intended(self, result: HostArray, inputs: Mapping[Value, HostArray]) -> bool:
        node = self._node
        # A transform is at fault only if it overflows; what it passes on is judged at its reader.
        is_transform = isinstance(node, InsertedNode)
        if np.isnan(result).any() and not is_transform:
            return False
        if any(isinstance(each, float) and math.isinf(each) for each in node.attributes.values()):
            return True
        written: list[Any] = [
            array == -math.inf if value in self._unchecked and not is_transform else np.isinf(array)
            for value, array in inputs.items()
        ]
        if not isinstance(node.definition, ElementwiseOp):
            written = [each.any() for each in written]
        unexplained = np.isinf(result)
        for each in written:
            unexplained = unexplained & ~each
        return not unexplained.any()

    def _error(self, output: Value, on_host: Mapping[Value, HostArray]) -> Exception:
        node = self._node
        op_type = node.title
        if isinstance(node, InsertedNode) and isinstance(node.serves, Node):
            op_type = f"{node.serves.type} (in its {node.type})"
        inputs = (
            f"{slot.name} = {value.name}: {_describe(on_host[value])}"
            for slot, value in node.reads()
            if value in on_host
        )
        problem = ValueError(
            f"its output is not finite\n  output {output.name}: {_describe(on_host[output])}"
        )
        return FloatingPointError(*op_error(problem, op_type, inputs, node.source, node.nesting).args)


def _on_host(value: Value, array: Array) -> HostArray:
    if value.place.is_host:
        return np.asarray(array)
    return np.asarray(as_logical(POOL.get(value.place).to_host(as_memory(array, value.meta)), value.meta))


def _is_finite(value: Value, array: Array) -> bool:
    if array.dtype not in FLOATS or not array.size:
        return True
    if value.place.is_host or array.dtype not in WIDE_FLOATS:
        with np.errstate(all="ignore"):
            return bool(np.isfinite(_on_host(value, array)).all())
    context = POOL.get(value.place)
    return bool(context.to_host(context.xp.isfinite(array).all()))


def _describe(array: HostArray) -> str:
    """Such as "float32[4, 3], from -2 to 7.5, 1 NaN, 2 -inf, the first at [0, 2]"."""
    wide = array.astype(np.float64)
    finite = np.isfinite(wide)
    parts = [str(TensorMeta(array.shape, array.dtype))]
    if finite.any():
        low, high = wide[finite].min(), wide[finite].max()
        parts.append(f"from {low:.6g} to {high:.6g}")
    kinds = {"NaN": np.isnan(wide), "inf": wide == math.inf, "-inf": wide == -math.inf}
    parts += [f"{found.sum()} {name}" for name, found in kinds.items() if found.any()]
    if array.ndim and not finite.all():
        parts.append(f"the first at {[int(each) for each in np.unravel_index(finite.argmin(), array.shape)]}")
    return ", ".join(parts)
