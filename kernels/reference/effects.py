"""Kernels that call into Python."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oarlock.graph.dtypes import ALL, BOOL, FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import same_shape
from oarlock.kernels.context import Array, DeviceContext, HostArray
from oarlock.kernels.registry import register_kernel


@register_kernel("print", dtypes=ALL)
def print_tensor(
    context: DeviceContext,
    out: TensorMeta,
    x: Array,
    shown: HostArray,
    *,
    label: str,
    message: str,
    fields: tuple[str, ...],
    summarize: int,
    turns: dict[str, Iterator[int]] | None,
    first_n: int,
    forward: bool,
    backward: bool,
) -> Array:
    if forward and (turns is None or next(turns[label]) < first_n):
        elements = shown.ravel() if summarize < 0 else shown.flat[:summarize]
        facts = {"message": message, "place": context.place, "shape": list(shown.shape), "dtype": shown.dtype}
        lines = [f"Variable: {label}"] * ("name" in fields)
        lines += [f"  - {name}: {fact}" for name, fact in facts.items() if name in fields]
        print(*lines, f"  - data: [{' '.join(map(str, elements))}]", sep="\n", flush=True)
    return x


@register_kernel("py_func", "cpu", [BOOL])
def py_func(
    context: DeviceContext,
    out: list[TensorMeta],
    inputs: list[HostArray],
    *,
    function: Callable[..., Any],
    **_: Any,
) -> list[HostArray]:
    # Copies both ways, so that the function may change or keep what it has.
    returned = function(*(each.copy() for each in inputs))
    if not out:
        return []
    is_several = isinstance(returned, tuple) or (
        isinstance(returned, list) and (len(out) > 1 or _holds_array(returned))
    )
    results = [np.asarray(each) for each in (returned if is_several else [returned])]
    if len(results) != len(out):
        raise ValueError(f"the function returned {len(results)} values for {len(out)} outputs")
    for result, meta in zip(results, out, strict=True):
        is_number = result.dtype in FLOATS or result.dtype.kind in "biu"
        if not (is_number if meta.dtype in FLOATS else np.can_cast(result.dtype, meta.dtype, "same_kind")):
            raise TypeError(f"the function returned {result.dtype} values for the output {meta}")
        if not same_shape(result.shape, meta.shape):
            raise ValueError(f"the function returned the shape {list(result.shape)} for the output {meta}")
    return [result.astype(meta.dtype) for result, meta in zip(results, out, strict=True)]


def _holds_array(returned: list[Any]) -> bool:
    return len(returned) == 1 and isinstance(returned[0], np.ndarray)
