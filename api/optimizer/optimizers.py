"""Optimizers, which add gradient and update ops to a program."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.arguments import as_number, refuse
from oarlock.executor.scope import global_scope
from oarlock.graph import builder, unique_name
from oarlock.graph.dtypes import FLOAT32, FLOAT64, HALVES
from oarlock.graph.program import Operator, Program
from oarlock.graph.variable import Parameter, Variable
from oarlock.nn.parameters import create_global_var
from oarlock.static.backward import Variables, append_backward, block_of, listed

__all__ = ["SGD", "Adam", "Momentum", "Optimizer"]


def _checked(value: Any, what: str, below: float = math.inf) -> float:
    number = float(as_number(value, what))
    if not 0 <= number < below:
        raise ValueError(f"{what} must be at least 0 and less than {below}, but it is {number}")
    return number


class Optimizer:
    """A subclass appends one parameter's update in `_update`."""

    def __init__(
        self,
        learning_rate: float,
        parameters: Variables | None = None,
        weight_decay: float | None = None,
        grad_clip: None = None,
        multi_precision: bool = False,
    ) -> None:
        refuse(type(self).__name__, grad_clip=grad_clip, multi_precision=multi_precision)
        self._parameters = None if parameters is None else listed(parameters)
        if any(isinstance(each, dict) for each in self._parameters or ()):
            raise NotImplementedError("parameter groups are not supported; use an optimizer for each group")
        if callable(learning_rate) or isinstance(learning_rate, Variable):
            raise NotImplementedError(
                "learning_rate must be a number; to follow a schedule, call set_lr between runs"
            )
        self._rate = _checked(learning_rate, "learning_rate")
        self._decay = 0.0 if weight_decay is None else _checked(weight_decay, "weight_decay")
        self._gradient_scale = 1.0
        # The programs that this optimizer trains share its state, by name.
        self._state_names: dict[str, str] = {}
        self._rate_fills: dict[Program, Operator] = {}

    def get_lr(self) -> float:
        return self._rate

    def set_lr(self, value: float) -> None:
        """Sets the rate in the current global scope, and for later runs of the startup program."""
        self._rate = _checked(value, "the learning rate")
        for fill in self._rate_fills.values():
            fill._set_attr("value", self._rate)
        name = self._state_names.get("learning_rate")
        if name is not None and (variable := global_scope().find_var(name)) is not None:
            variable.get_tensor().set(np.array(self._rate, FLOAT64))

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameters: Variables | None = None,
        no_grad_set: Variables | None = None,
    ) -> tuple[list[Operator], list[tuple[Variable, Variable]]]:
        """Returns the update ops, and each updated parameter with its gradient."""
        if block_of(loss).parent is not None:
            raise NotImplementedError("a branch cannot update parameters; return the loss and minimize that")
        with builder.program_guard(loss.block.program, startup_program):
            pairs = append_backward(loss, self._parameters if parameters is None else parameters, no_grad_set)
            if not pairs:
                raise ValueError(
                    f"the loss {loss!r} depends on no trainable parameter; check stop_gradient, "
                    "parameters and no_grad_set"
                )
            return self.apply_gradients(pairs), pairs

    def apply_gradients(self, params_grads: Sequence[tuple[Variable, Variable]]) -> list[Operator]:
        """Appends the updates for gradients from `append_backward`, which the caller may have changed."""
        with builder.building(role="optimize"):
            rate = self._rate_variable()
            devices, directions, updates = _devices_of_readers(), [], []
            # Every gradient is final before any parameter changes.
            for parameter, gradient in params_grads:
                with builder.building(device=devices[parameter.name]):
                    directions.append(self._direction(parameter, gradient))
            for (parameter, _), direction in zip(params_grads, directions, strict=True):
                with builder.building(device=devices[parameter.name]):
                    updates.append(self._update(parameter, direction, _own_rate(parameter, rate)))
            return updates

    def _update(self, parameter: Variable, gradient: Variable, rate: Variable) -> Operator:
        raise NotImplementedError(f"{type(self).__name__} defines no update; use SGD, Momentum or Adam")

    def _direction(self, parameter: Variable, gradient: Variable) -> Variable:
        if self._gradient_scale != 1:
            gradient = gradient * self._gradient_scale
        return gradient + parameter * self._decay if self._decay else gradient

    def _state(
        self, stem: str, shape: Sequence[int], value: float, dtype: Any, on_host: bool = False
    ) -> Variable:
        if stem not in self._state_names:
            self._state_names[stem] = unique_name.generate(stem)
        return create_global_var(shape, value, dtype, True, on_host, self._state_names[stem])

    def _zeros_for(self, parameter: Variable, name: str) -> Variable:
        # In 16 bits a small gradient's square rounds to 0, and a moment times 0.999 rounds back to itself.
        dtype = FLOAT32 if parameter.dtype in HALVES else parameter.dtype
        return self._state(f"{parameter.name}_{name}", parameter.shape, 0.0, dtype)

    def _rate_variable(self) -> Variable:
        """It stays on the host, from where a kernel takes it by value."""
        rate = self._state("learning_rate", [], self._rate, FLOAT64, on_host=True)
        startup = builder.default_startup_program()
        write = startup.global_block().var(rate.name).op
        assert write is not None
        fill = write.input_variables[0].op
        assert fill is not None
        self._rate_fills[startup] = fill
        return rate


def _devices_of_readers() -> dict[str, str | None]:
    """A parameter that is read only under `device_guard("cpu")` is updated there too, and so lives there."""
    devices: dict[str, set[str | None]] = {}
    for operator in builder.current_block().ops:
        for name in operator.input_arg_names if operator.role == "forward" else ():
            devices.setdefault(name, set()).add(operator.device)
    own = builder.current_device()
    return defaultdict(lambda: own, {name: "cpu" for name, found in devices.items() if found == {"cpu"}})


def _own_rate(parameter: Variable, rate: Variable) -> Variable:
    factor = parameter.optimize_attr["learning_rate"] if isinstance(parameter, Parameter) else 1
    with builder.building(device="cpu"):
        return rate if factor == 1 else rate * factor


class SGD(Optimizer):
    def __init__(
        self,
        learning_rate: float = 0.001,
        parameters: Variables | None = None,
        weight_decay: float | None = None,
        grad_clip: None = None,
        multi_precision: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, multi_precision)

    def _update(self, parameter: Variable, gradient: Variable, rate: Variable) -> Operator:
        return builder.append_op("sgd", [parameter, gradient, rate], {}, [parameter])


class Momentum(Optimizer):
    def __init__(
        self,
        learning_rate: float = 0.001,
        momentum: float = 0.9,
        parameters: Variables | None = None,
        use_nesterov: bool = False,
        weight_decay: float | None = None,
        grad_clip: None = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, multi_precision)
        self._gradient_scale = _checked(rescale_grad, "rescale_grad")
        self._attributes = {"mu": _checked(momentum, "momentum"), "use_nesterov": bool(use_nesterov)}

    def _update(self, parameter: Variable, gradient: Variable, rate: Variable) -> Operator:
        velocity = self._zeros_for(parameter, "velocity")
        return builder.append_op(
            "momentum", [parameter, gradient, rate, velocity], self._attributes, [parameter, velocity]
        )


class Adam(Optimizer):
    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Variables | None = None,
        weight_decay: float | None = None,
        grad_clip: None = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
    ) -> None:
        refuse("Adam", amsgrad=amsgrad)
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, multi_precision)
        self._attributes = {
            "beta1": _checked(beta1, "beta1", below=1),
            "beta2": _checked(beta2, "beta2", below=1),
            "epsilon": _checked(epsilon, "epsilon"),
            "lazy_mode": bool(lazy_mode),
        }

    def _update(self, parameter: Variable, gradient: Variable, rate: Variable) -> Operator:
        state = [self._zeros_for(parameter, name) for name in ("moment1", "moment2")]
        # In float32, 1 - 0.999 would be off by 1 part in 80,000.
        state += [
            self._state(f"{parameter.name}_{beta}_pow_acc", [], self._attributes[beta], FLOAT64)
            for beta in ("beta1", "beta2")
        ]
        return builder.append_op(
            "adam", [parameter, gradient, rate, *state], self._attributes, [parameter, *state]
        )
