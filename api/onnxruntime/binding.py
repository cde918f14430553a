"""`IOBinding`: the inputs of a session's runs, and where their outputs go."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from oarlock.graph.places import Place
from oarlock.kernels.context import HostArray
from oarlock.onnxruntime import providers
from oarlock.onnxruntime.values import OrtValue, at_address, on_place

__all__ = ["IOBinding"]


class _Session(Protocol):
    @property
    def _input_names(self) -> Collection[str]: ...


class IOBinding:
    """Inputs are bound by reference, so a run sees what they hold then. One thread uses it at a time."""

    def __init__(self, session: _Session) -> None:
        self._input_names = session._input_names
        self._inputs: dict[str, OrtValue] = {}
        # For each output, the caller's buffer, or the place on which each run makes a new one.
        self._targets: dict[str, OrtValue | Place] = {}
        self._outputs: dict[str, OrtValue] = {}

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if name not in self._input_names:
            raise RuntimeError(f"the model has no input {name!r}; it has {list(self._input_names)}")
        self._inputs[name] = ortvalue

    def bind_cpu_input(self, name: str, arr_on_cpu: HostArray) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        place = providers.place_of(device_type, device_id)
        self.bind_ortvalue_input(name, at_address(place, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        place = providers.place_of(device_type, device_id)
        if buffer_ptr is None:
            self._targets[name], self._outputs[name] = place, OrtValue(None)
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound to a buffer needs its element_type and its shape")
        else:
            self.bind_ortvalue_output(name, at_address(place, element_type, shape, buffer_ptr))

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            each._tensor.numpy() if each.is_tensor() else each._content for each in self._outputs.values()
        ]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """An `OrtValue` is complete once it has been made or updated."""

    def synchronize_outputs(self) -> None:
        """A run returns only once its outputs are complete."""

    def _deliver(self, results: Sequence[OrtValue]) -> None:
        """Writes no buffer unless all of them fit."""
        pairs = list(zip(self._targets.items(), results, strict=True))
        for (name, target), result in pairs:
            if isinstance(target, OrtValue) and (bound := _summary(target)) != _summary(result):
                raise RuntimeError(f"the output {name!r} is {_summary(result)}, but its buffer is {bound}")
        for (name, target), result in pairs:
            if isinstance(target, OrtValue):
                target.update_inplace(result)
            elif result.is_tensor() and result._tensor.place is not target:
                self._outputs[name] = on_place(result.numpy(), target)
            else:
                self._outputs[name] = result


def _summary(value: OrtValue) -> str:
    return f"{value.data_type()} {value.shape()}"
