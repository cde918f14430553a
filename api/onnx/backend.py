"""The ONNX standard's Backend interface: `prepare(model).run(inputs)`, `run_model` and `run_node`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.device import is_compiled_with_cuda
from oarlock.executor.runtime.executor import Executor
from oarlock.graph.places import CPUPlace, CUDAPlace, Place
from oarlock.onnx.programs import runnable
from oarlock.onnx.reading import ModelFile, onnx

from onnx.backend import base  # isort: skip (after `reading`, which explains a missing package)

__all__ = ["Backend", "BackendRep", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A model with a scope of its own.

    Where an op needs an input's value to be built, such as axes, the model is imported for each value.
    """

    def __init__(self, model: onnx.ModelProto, executor: Executor) -> None:
        self._model, self._executor = runnable(ModelFile(model), {}), executor
        weights = {each.name for each in model.graph.initializer}
        self._inputs = [each.name for each in model.graph.input if each.name not in weights]
        self._outputs = base.namedtupledict("Outputs", [each.name for each in model.graph.output])
        self._output_names = [each.name for each in model.graph.output]

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` are by name, or in the model's order. A sequence is a list, and an empty optional None."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self._inputs):
                raise ValueError(f"the model has the inputs {self._inputs}, but got {len(listed)} arrays")
            inputs = dict(zip(self._inputs, listed, strict=True))
        if absent := [name for name in self._inputs if name not in inputs]:
            raise ValueError(f"the inputs {absent} are missing")
        return self._outputs(*self._model.run(self._executor, dict(inputs), self._output_names, True))


def _place(device: str) -> Place:
    kind, _, number = device.partition(":")
    if kind not in ("CPU", "CUDA"):
        raise ValueError(f"the device must be 'CPU', 'CUDA' or 'CUDA:n', but it is {device!r}")
    return CPUPlace() if kind == "CPU" else CUDAPlace(int(number or 0))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str | Place = "CPU", **options: Any) -> BackendRep:
        """`device` may be one of our places too. The option `mode` is the executor's."""
        place = _place(device) if isinstance(device, str) else device
        mode, precision = options.get("mode", "compiled"), options.get("precision", "float32")
        return BackendRep(model, Executor(place, mode, precision=precision))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        helper, version = onnx.helper, options.get("opset_version", onnx.defs.onnx_opset_version())
        given = (
            inputs
            if isinstance(inputs, Mapping)
            else dict(zip(filter(None, node.input), inputs, strict=True))
        )
        arrays = {name: np.asarray(each) for name, each in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        graph = helper.make_graph(
            [node], "node", declared, [onnx.ValueInfoProto(name=each) for each in node.output if each]
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU" or (device.partition(":")[0] == "CUDA" and is_compiled_with_cuda())


prepare, run_model, run_node, supports_device = (
    Backend.prepare,
    Backend.run_model,
    Backend.run_node,
    Backend.supports_device,
)
