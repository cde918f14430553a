"""The optimizers, under fluid's names: `parameter_list` for `parameters`, `regularization` for decay."""

from collections.abc import Callable
from typing import Any

from oarlock import optimizer, tensor
from oarlock.fluid.clip import clipped_as_set
from oarlock.fluid.uncovered import advising
from oarlock.graph import builder
from oarlock.graph.dtypes import FLOAT32
from oarlock.graph.program import Operator, Program, Variable
from oarlock.nn.clip import Pairs
from oarlock.optimizer.base import Clip, Rate
from oarlock.optimizer.settings import Decay, checked
from oarlock.static.averaging import ExponentialMovingAverage
from oarlock.static.backward import Variables, listed, minimized, set_checkpoints

__all__ = [
    "SGD",
    "Adadelta",
    "AdadeltaOptimizer",
    "Adagrad",
    "AdagradOptimizer",
    "Adam",
    "AdamOptimizer",
    "Adamax",
    "AdamaxOptimizer",
    "ExponentialMovingAverage",
    "Lamb",
    "LambOptimizer",
    "Momentum",
    "MomentumOptimizer",
    "Optimizer",
    "RMSProp",
    "RMSPropOptimizer",
    "RecomputeOptimizer",
    "SGDOptimizer",
]
__getattr__ = advising("optimizer", __all__)


class Optimizer(optimizer.Optimizer):
    """What fluid's optimizers do differently."""

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Variables | None = None,
        no_grad_set: Variables | None = None,
    ) -> tuple[list[Operator], list[tuple[Variable, Variable]]]:
        return super().minimize(loss, startup_program, parameter_list, no_grad_set)

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Variables | None = None,
        no_grad_set: Variables | None = None,
        callbacks: None = None,
    ) -> list[tuple[Variable, Variable]]:
        return super().backward(loss, startup_program, parameter_list, no_grad_set, callbacks)

    def _clipped(self, pairs: Pairs) -> Pairs:
        return clipped_as_set(pairs) if self._defaults["grad_clip"] is None else super()._clipped(pairs)

    def _global_learning_rate(self, program: Program | None = None) -> Variable | None:
        """The rate as a variable to fetch, or None before `minimize`. Many scripts use this private name."""
        if isinstance(self._learning_rate, Variable):
            return self._learning_rate
        block = (builder.default_main_program() if program is None else program).global_block()
        rate = self._states.get("learning_rate")
        if rate is None or not block.has_var(rate.name):
            return None
        # Scripts ask in every step, and each new op would cost a new plan.
        if not block.has_var(name := f"{rate.name}.fetched"):
            with builder.building(block=block, role="optimize"):
                tensor.assign(tensor.reshape(rate, [1]).astype(FLOAT32), block.create_var(name, [1]))
        return block.var(name)


class SGDOptimizer(Optimizer, optimizer.SGD):
    def __init__(
        self,
        learning_rate: Rate,
        parameter_list: Variables | None = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        optimizer.SGD.__init__(self, learning_rate, parameter_list, regularization, grad_clip)


class MomentumOptimizer(Optimizer, optimizer.Momentum):
    def __init__(
        self,
        learning_rate: Rate,
        momentum: float,
        parameter_list: Variables | None = None,
        use_nesterov: bool = False,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        own = (momentum, parameter_list, use_nesterov)
        optimizer.Momentum.__init__(self, learning_rate, *own, regularization, grad_clip)


class AdagradOptimizer(Optimizer, optimizer.Adagrad):
    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        parameter_list: Variables | None = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        common = (parameter_list, regularization, grad_clip)
        optimizer.Adagrad.__init__(self, learning_rate, epsilon, *common, name, initial_accumulator_value)


class AdamOptimizer(Optimizer, optimizer.Adam):
    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Variables | None = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
        lazy_mode: bool = False,
    ) -> None:
        common = (parameter_list, regularization, grad_clip)
        optimizer.Adam.__init__(self, learning_rate, beta1, beta2, epsilon, *common, lazy_mode)


class AdamaxOptimizer(Optimizer, optimizer.Adamax):
    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Variables | None = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        common = (parameter_list, regularization, grad_clip)
        optimizer.Adamax.__init__(self, learning_rate, beta1, beta2, epsilon, *common)


class AdadeltaOptimizer(Optimizer, optimizer.Adadelta):
    """As in fluid, and in the method's paper, the step does not depend on any learning rate."""

    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameter_list: Variables | None = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        common = (parameter_list, regularization, grad_clip)
        optimizer.Adadelta.__init__(self, learning_rate, epsilon, rho, *common)

    def _append_update(self, parameter: Variable, gradient: Variable, rate: Variable) -> Operator:
        return super()._append_update(parameter, gradient, tensor.ones([], rate.dtype))


class RMSPropOptimizer(Optimizer, optimizer.RMSProp):
    def __init__(
        self,
        learning_rate: Rate,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameter_list: Variables | None = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        common = (parameter_list, regularization, grad_clip)
        optimizer.RMSProp.__init__(self, learning_rate, rho, epsilon, momentum, centered, *common)


class LambOptimizer(Optimizer, optimizer.Lamb):
    def __init__(
        self,
        learning_rate: Rate = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameter_list: Variables | None = None,
        regularization: Decay = None,
        grad_clip: Clip = None,
        exclude_from_weight_decay_fn: Callable[[Variable], bool] | None = None,
        name: str | None = None,
    ) -> None:
        own = (lamb_weight_decay, beta1, beta2, epsilon, parameter_list)
        optimizer.Lamb.__init__(
            self, learning_rate, *own, grad_clip, exclude_from_weight_decay_fn, always_adapt=True
        )
        self._defaults = {**self._defaults, **checked({"weight_decay": regularization}, self._checks)}


class RecomputeOptimizer:
    """Recomputes what lies between the checkpoints. Everything else is the wrapped optimizer's."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._checkpoints: Variables | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_optimizer":
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def apply_gradients(self, params_grads: Pairs) -> Any:
        return self._optimizer.apply_gradients(params_grads)

    def _set_checkpoints(self, checkpoints: Variables) -> None:
        self._checkpoints = listed(checkpoints)

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Variables | None = None,
        no_grad_set: Variables | None = None,
    ) -> tuple[list[Operator], list[tuple[Variable, Variable]]]:
        return minimized(self, loss, startup_program, parameter_list, no_grad_set)

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Variables | None = None,
        no_grad_set: Variables | None = None,
        callbacks: None = None,
    ) -> Any:
        if self._checkpoints is None:
            raise RuntimeError("RecomputeOptimizer has no checkpoints; call _set_checkpoints first")
        set_checkpoints(loss, self._checkpoints)
        return self._optimizer.backward(loss, startup_program, parameter_list, no_grad_set, callbacks)


Adadelta = AdadeltaOptimizer
Adagrad = AdagradOptimizer
Adam = AdamOptimizer
Adamax = AdamaxOptimizer
Lamb = LambOptimizer
Momentum = MomentumOptimizer
RMSProp = RMSPropOptimizer
SGD = SGDOptimizer
