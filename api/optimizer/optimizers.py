"""The optimizers. Each names its settings, its state and its op; `graph.ops.optimizers` has the formulas."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from oarlock.arguments import refuse
from oarlock.graph.program import Variable
from oarlock.optimizer.base import Clip, Optimizer, Rate, Update
from oarlock.optimizer.settings import CHECKS, Check, Decay, Parameters, Settings, non_negative

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Lamb", "Momentum", "RMSProp"]


def _pick(settings: Settings, *names: str) -> dict[str, Any]:
    return {name: settings[name] for name in names}


class SGD(Optimizer):
    def __init__(
        self,
        learning_rate: Rate = 0.001,
        parameters: Parameters | None = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        multi_precision: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, multi_precision=multi_precision)

    def _update(self, parameter: Variable, settings: Settings) -> Update:
        return Update("sgd", [], {})


class Momentum(Optimizer):
    def __init__(
        self,
        learning_rate: Rate = 0.001,
        momentum: float = 0.9,
        parameters: Parameters | None = None,
        use_nesterov: bool = False,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
    ) -> None:
        own: dict[str, Any] = dict(momentum=momentum, use_nesterov=use_nesterov, rescale_grad=rescale_grad)
        super().__init__(
            learning_rate, parameters, weight_decay, grad_clip, **own, multi_precision=multi_precision
        )

    def _update(self, parameter: Variable, settings: Settings) -> Update:
        attributes = {"mu": settings["momentum"], "use_nesterov": settings["use_nesterov"]}
        return Update("momentum", [self._accumulator(parameter, "velocity")], attributes)


class Adagrad(Optimizer):
    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        parameters: Parameters | None = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        own: dict[str, Any] = dict(epsilon=epsilon, initial_accumulator_value=initial_accumulator_value)
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, **own)

    def _update(self, parameter: Variable, settings: Settings) -> Update:
        squares = self._accumulator(parameter, "moment", settings["initial_accumulator_value"])
        return Update("adagrad", [squares], _pick(settings, "epsilon"))


class RMSProp(Optimizer):
    def __init__(
        self,
        learning_rate: Rate,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameters: Parameters | None = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        own: dict[str, Any] = dict(rho=rho, epsilon=epsilon, momentum=momentum, centered=centered)
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, **own)

    def _update(self, parameter: Variable, settings: Settings) -> Update:
        names = ["momentum", "mean_square", *(["mean_grad"] if settings["centered"] else [])]
        state = [self._accumulator(parameter, name) for name in names]
        return Update("rmsprop", state, _pick(settings, "rho", "epsilon", "momentum"))


class Adadelta(Optimizer):
    def __init__(
        self,
        learning_rate: Rate = 0.001,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameters: Parameters | None = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, epsilon=epsilon, rho=rho)

    def _update(self, parameter: Variable, settings: Settings) -> Update:
        state = [self._accumulator(parameter, name) for name in ("_avg_squared_grad", "_avg_squared_update")]
        return Update("adadelta", state, _pick(settings, "rho", "epsilon"))


class _WithMoments(Optimizer):
    def _moments(self, parameter: Variable, settings: Settings) -> list[Variable]:
        state = [self._accumulator(parameter, name) for name in ("moment1", "moment2")]
        state += [self._power(parameter, beta, settings) for beta in ("beta1", "beta2")]
        return [*state, self._accumulator(parameter, "moment2_max")] if settings.get("amsgrad") else state


class Adam(_WithMoments):
    """With `lazy_mode`, a SelectedRows gradient moves only its own rows and their moments."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters | None = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
    ) -> None:
        own: dict[str, Any] = dict(beta1=beta1, beta2=beta2, epsilon=epsilon)
        own.update(lazy_mode=lazy_mode, multi_precision=multi_precision, amsgrad=amsgrad)
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, **own)

    def _update(self, parameter: Variable, settings: Settings) -> Update:
        attributes = _pick(settings, "beta1", "beta2", "epsilon", "lazy_mode")
        return Update("adam", self._moments(parameter, settings), attributes)


class AdamW(_WithMoments):
    """Adam, whose `weight_decay` shrinks the parameter directly and never enters the moments.

    `apply_decay_param_fun(name)` says whether a parameter decays, and `lr_ratio(parameter)` scales its rate.
    """

    _checks: ClassVar[Mapping[str, Check]] = {**CHECKS, "weight_decay": non_negative}

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters | None = None,
        weight_decay: float = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[Variable], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Clip = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
    ) -> None:
        refuse("AdamW", use_lowprecision_moment=use_lowprecision_moment)
        own: dict[str, Any] = dict(beta1=beta1, beta2=beta2, epsilon=epsilon)
        own.update(lazy_mode=lazy_mode, multi_precision=multi_precision, amsgrad=amsgrad)
        own.update(lr_ratio=lr_ratio, apply_decay_param_fun=apply_decay_param_fun)
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, **own)

    def _regularizer(self, settings: Settings) -> None:
        return None

    def _rate_factor(self, parameter: Variable, settings: Settings) -> float:
        ratio = 1.0 if settings["lr_ratio"] is None else settings["lr_ratio"](parameter)
        return super()._rate_factor(parameter, settings) * non_negative(ratio, "what lr_ratio returns")

    def _update(self, parameter: Variable, settings: Settings) -> Update:
        decays = settings["apply_decay_param_fun"]
        attributes = _pick(settings, "beta1", "beta2", "epsilon", "lazy_mode")
        attributes["coeff"] = settings["weight_decay"] if decays is None or decays(parameter.name) else 0.0
        return Update("adamw", self._moments(parameter, settings), attributes)


class Adamax(Optimizer):
    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters | None = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        own: dict[str, Any] = dict(beta1=beta1, beta2=beta2, epsilon=epsilon)
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, **own)

    def _update(self, parameter: Variable, settings: Settings) -> Update:
        state = [self._accumulator(parameter, name) for name in ("moment", "inf_norm")]
        state.append(self._power(parameter, "beta1", settings))
        return Update("adamax", state, _pick(settings, "beta1", "beta2", "epsilon"))


class Lamb(_WithMoments):
    """The step of a parameter that decays, or of any with `always_adapt`, scales with its norm."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameters: Parameters | None = None,
        grad_clip: Clip = None,
        exclude_from_weight_decay_fn: Callable[[Variable], bool] | None = None,
        multi_precision: bool = False,
        always_adapt: bool = False,
        name: str | None = None,
    ) -> None:
        own: dict[str, Any] = dict(beta1=beta1, beta2=beta2, epsilon=epsilon, always_adapt=always_adapt)
        own.update(lamb_weight_decay=lamb_weight_decay, multi_precision=multi_precision)
        own.update(exclude_from_weight_decay_fn=exclude_from_weight_decay_fn)
        super().__init__(learning_rate, parameters, None, grad_clip, **own)

    def _update(self, parameter: Variable, settings: Settings) -> Update:
        is_excluded = settings["exclude_from_weight_decay_fn"]
        decay = 0.0 if is_excluded is not None and is_excluded(parameter) else settings["lamb_weight_decay"]
        attributes = _pick(settings, "beta1", "beta2", "epsilon")
        attributes.update(weight_decay=decay, adapts=decay > 0 or settings["always_adapt"])
        return Update("lamb", self._moments(parameter, settings), attributes)
