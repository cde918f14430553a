"""Ops that call into Python. They run whether or not their results are read, in the program's order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.graph.builder import append_op, apply
from oarlock.graph.definition import OpDefinition, Slot, define_op
from oarlock.graph.dtypes import BOOL, FLOATS, DType
from oarlock.graph.layouts import ANY_LAYOUT
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import unknown_size


@define_op
class Print(OpDefinition):
    """Yields `X`. `Shown` is the same tensor, so that the plan shows its copy to the host.

    If `forward`, it prints the tensor; if `backward`, its gradient gets a `print` too.
    """

    name = "print"
    inputs = (Slot("X"), Slot("Shown", "host"))
    has_side_effects = True

    def infer_meta(self, x: TensorMeta, shown: TensorMeta, **_: Any) -> TensorMeta:
        return x

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "it prints from Python"

    def without_effects(self, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**attributes, "forward": False}

    def gradient(self, grad: Variable, out: Variable, *_: Variable, **attributes: Any) -> Any:
        if attributes["backward"]:
            changes = {"forward": True, "backward": False, "label": attributes["label"] + "@GRAD"}
            grad = apply("print", grad, grad, **attributes | changes)
        return grad, None


@define_op
class PyFunc(OpDefinition):
    """Calls `function` on NumPy arrays. `results` are the dtype and the shape, with -1s, of each output.

    `backward` is called on the inputs and the outputs, less those at the `skipped` positions, and then on the
    outputs' gradients.
    """

    name = "py_func"
    inputs = (Slot("X", many=True),)
    outputs = (Slot("Out", many=True),)
    has_side_effects = True

    def infer_meta(
        self, inputs: list[TensorMeta], *, results: Sequence[tuple[DType, Sequence[int]]], **_: Any
    ) -> list[TensorMeta]:
        return [
            TensorMeta(tuple(unknown_size() if size < 0 else size for size in shape), dtype)
            for dtype, shape in results
        ]

    def get_expected_kernel_type(self, backend: str, inputs: Any, outputs: Any) -> KernelKey:
        return KernelKey(backend, ANY_LAYOUT, BOOL)

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "it calls a Python function"

    def gradient(
        self,
        grads: list[Variable | None],
        outs: list[Variable],
        inputs: list[Variable],
        *,
        backward: Callable[..., Any] | None,
        skipped: tuple[int, ...],
        **_: Any,
    ) -> list[Variable | None]:
        if backward is None:
            raise NotImplementedError(
                "it has no gradient; pass backward_func, or set stop_gradient on its output"
            )
        shown = [each for position, each in enumerate([*inputs, *outs]) if position not in skipped]
        floats = [each for each in inputs if each.dtype in FLOATS]

        def call(*arrays: Any) -> tuple[Any, ...]:
            rest = iter(arrays[len(floats) :])
            passed = [None if each is None else next(rest) for each in (*shown, *grads)]
            returned = backward(*passed)
            slopes = list(returned) if isinstance(returned, list | tuple) else [returned]
            if len(slopes) != len(inputs):
                raise ValueError(f"backward_func returned {len(slopes)} gradients for {len(inputs)} inputs")
            wanted = (slope for slope, each in zip(slopes, inputs, strict=True) if each.dtype in FLOATS)
            return tuple(
                np.zeros_like(like) if slope is None else slope
                for slope, like in zip(wanted, arrays, strict=False)
            )

        given = [*floats, *shown, *(grad for grad in grads if grad is not None)]
        results = tuple((each.dtype, tuple(each.shape)) for each in floats)
        attributes = {"function": call, "results": results, "backward": None, "skipped": ()}
        slopes = iter(append_op("py_func", [given], attributes).outputs)
        return [
            with_shape_of(next(slopes), each, "a gradient has its input's shape")
            if each.dtype in FLOATS
            else None
            for each in inputs
        ]
