"""The ONNX standard's Backend interface: `prepare(model).run(inputs)`, `run_model` and `run_node`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.device import is_compiled_with_cuda
from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.scope import Scope
from oarlock.graph.places import CPUPlace, CUDAPlace, Place
from oarlock.graph.support.caches import remember
from oarlock.onnx import load_into
from oarlock.onnx.graphs import InputsNeededError
from oarlock.onnx.reading import ModelFile, onnx

from onnx.backend import base  # isort: skip (after `reading`, which explains a missing package)

__all__ = ["Backend", "BackendRep", "prepare", "run_model", "run_node", "supports_device"]

_MOST_PROGRAMS = 16


class BackendRep(base.BackendRep):
    """A model with a scope of its own.

    Where an op needs an input's value to be built, such as axes, the model is imported for each value.
    """

    def __init__(self, model: onnx.ModelProto, executor: Executor) -> None:
        self._file, self._executor = ModelFile(model), executor
        weights = {each.name for each in model.graph.initializer}
        self._inputs = [each.name for each in model.graph.input if each.name not in weights]
        self._outputs = base.namedtupledict("Outputs", [each.name for each in model.graph.output])
        self._containers = {
            each.name
            for each in model.graph.input
            if each.type.WhichOneof("value") in ("sequence_type", "optional_type")
        }
        self._fixed: set[str] = set()
        self._imported: dict[tuple[Any, ...], tuple[Scope, list[Any]]] = {}
        try:
            self._import({})
        except InputsNeededError as error:
            self._fixed = error.inputs

    def _import(self, fixed: Mapping[str, Any]) -> tuple[Scope, list[Any]]:
        """Of a sequence or an optional, only the rank is fixed."""
        shapes = {name: [None] * _rank(each) for name, each in fixed.items() if name in self._containers}
        constants = {name: np.asarray(each) for name, each in fixed.items() if name not in shapes}
        key = tuple(
            (name, len(shapes[name]))
            if name in shapes
            else (name, constants[name].shape, constants[name].tobytes())
            for name in sorted(fixed)
        )
        if (found := self._imported.get(key)) is None:
            scope = Scope()
            loaded = load_into(scope, self._file, shapes, constants)
            found = remember(self._imported, key, (scope, loaded), _MOST_PROGRAMS)
        return found

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` are by name, or in the model's order. A sequence is a list, and an empty optional None."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self._inputs):
                raise ValueError(f"the model has the inputs {self._inputs}, but got {len(listed)} arrays")
            inputs = dict(zip(self._inputs, listed, strict=True))
        if absent := [name for name in self._inputs if name not in inputs]:
            raise ValueError(f"the inputs {absent} are missing")
        # Giving an input that has a default in the model replaces that.
        fixed = self._fixed | inputs.keys() - self._inputs
        while True:
            try:
                scope, (program, feeds, fetches) = self._import({name: inputs[name] for name in fixed})
                break
            except InputsNeededError as error:
                if error.inputs <= fixed:
                    raise
                fixed = fixed | error.inputs
                self._fixed = self._fixed | error.inputs
        results = self._executor.run(program, {name: inputs[name] for name in feeds}, fetches, scope=scope)
        return self._outputs(*results)


def _rank(container: Any) -> int:
    """That of its elements. An empty one is taken to be for vectors."""
    elements = container if isinstance(container, list) else [] if container is None else [container]
    return np.ndim(elements[0]) if elements else 1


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
