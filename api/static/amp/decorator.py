"""An optimizer that trains in mixed precision."""

import warnings
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from oarlock.arguments import require_instance
from oarlock.graph import builder
from oarlock.graph.dtypes import BFLOAT16, FLOAT16, HALVES
from oarlock.graph.program import Block, Operator, Program, Variable
from oarlock.nn.clip import Pairs
from oarlock.static.amp.fp16_lists import AutoMixedPrecisionLists, Policy, as_half, as_level
from oarlock.static.amp.fp16_utils import mark
from oarlock.static.amp.loss_scaling import NO_SCALING, LossScaler, Scaling
from oarlock.static.backward import Variables, block_of, chosen_parameters, minimized, program_of

__all__ = ["OptimizerWithMixedPrecision", "decorate"]


@runtime_checkable
class AnyOptimizer(Protocol):
    """An optimizer, or a wrapper such as fleet's."""

    def backward(self, loss: Variable, /, *arguments: Any) -> list[tuple[Variable, Variable]]: ...

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]: ...


def require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, AnyOptimizer) or isinstance(optimizer, type):
        raise TypeError(f"optimizer must be one from oarlock.optimizer, not {type(optimizer).__name__}")


def innermost(optimizer: Any) -> Any:
    while "_optimizer" in vars(optimizer):
        optimizer = optimizer._optimizer
    return optimizer


class OptimizerWithMixedPrecision:
    """Marks the forward ops, and scales the loss. Everything else is the wrapped optimizer's."""

    def __init__(
        self,
        optimizer: Any,
        policy: Policy,
        scaler: LossScaler,
        uses_guards: bool = False,
        master_weight: bool = True,
    ) -> None:
        require_optimizer(optimizer)
        if decoration_of(optimizer) is not None:
            raise ValueError("the optimizer already trains in mixed precision; decorate it once")
        if getattr(optimizer, "merges_gradients", False):
            raise ValueError(
                "loss scaling must see the merged gradients; decorate the optimizer before passing it to "
                "fleet.distributed_optimizer, or set the strategy's amp"
            )
        self._optimizer: AnyOptimizer = optimizer
        self._policy, self._scaler, self._master_weight = policy, scaler, master_weight
        self._uses_guards = uses_guards and policy.level == "O2"
        self._loss_scaling: Variable | None = None
        self._scaled_loss: Variable | None = None
        # The gradients of each `backward` that `apply_gradients` has not yet followed, by the loss's block.
        self._pending: dict[Block, Pairs] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_optimizer":
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def get_loss_scaling(self) -> Variable:
        """The variable that holds the scale of the next step."""
        if self._loss_scaling is None:
            raise RuntimeError("there is no loss scaling yet; call minimize first")
        return self._loss_scaling

    def get_scaled_loss(self) -> Variable | None:
        return self._scaled_loss

    def amp_init(
        self,
        place: object,
        scope: object = None,
        test_program: Program | None = None,
        use_fp16_test: bool = False,
        rewrite_master_weight: bool = False,
    ) -> None:
        """Marks `test_program`, at level O2 or with `use_fp16_test`. The weights stay in float32."""
        if self._scaled_loss is None:
            raise RuntimeError("amp_init needs the training program; call minimize first")
        if test_program is not None:
            require_instance(test_program, Program, "test_program")
            if use_fp16_test or self._policy.level == "O2":
                mark(test_program, self._policy, self._uses_guards)

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Variables | None = None,
        no_grad_set: Variables | None = None,
        *,
        parameters: Variables | None = None,
    ) -> tuple[list[Operator], list[tuple[Variable, Variable]]]:
        """A fetch of one of the gradients gives it unscaled."""
        chosen = chosen_parameters(parameter_list, parameters)
        return minimized(self, loss, startup_program, chosen, no_grad_set)

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Variables | None = None,
        no_grad_set: Variables | None = None,
        callbacks: None = None,
    ) -> list[tuple[Variable, Variable]]:
        """The gradients of the scaled loss, which `apply_gradients` unscales."""
        with builder.program_guard(program := program_of(loss), startup_program):
            mark(program, self._policy, self._uses_guards)
            self._loss_scaling, self._scaled_loss = self._scaler.scale_variable(), self._scaler.scaled(loss)
            arguments = startup_program, parameter_list, no_grad_set, callbacks
            pairs = self._optimizer.backward(self._scaled_loss, *arguments)
        self._pending[block_of(loss)] = list(pairs)
        return pairs

    def apply_optimize(
        self, loss: Variable, startup_program: Program | None, params_grads: Pairs
    ) -> list[Operator]:
        with builder.program_guard(program_of(loss), startup_program):
            return self.apply_gradients(params_grads)

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]:
        block: Block | None = builder.current_block()
        while block is not None:
            # In a branch the update may not run at all, but the forward pass around it always does.
            if (pairs := self._pending.pop(block, None)) and block is not builder.current_block():
                self._scaler.guard_statistics(block, pairs)
            block = block.parent
        updates = self._scaler.apply(params_grads, updater(self._optimizer, self._master_weight))
        # This puts the scale and its counts into the optimizer's `state_dict`.
        innermost(self._optimizer)._states.update(self._scaler.state)
        return updates


def updater(optimizer: AnyOptimizer, master_weight: bool) -> Callable[[Pairs], list[Operator]]:
    """`apply_gradients`, for float32 gradients even of the parameters that the user made 16-bit."""

    def update(pairs: Pairs) -> list[Operator]:
        fitted = []
        for parameter, gradient in pairs:
            if parameter.dtype in HALVES:
                settings = innermost(optimizer)._settings(parameter)
                settings["multi_precision"] = master_weight or settings.get("multi_precision", False)
                gradient = gradient if settings["multi_precision"] else gradient.astype(parameter.dtype)
            fitted.append((parameter, gradient))
        return optimizer.apply_gradients(fitted)

    return update


def decoration_of(optimizer: Any) -> OptimizerWithMixedPrecision | None:
    """It, or the one that it wraps, if that trains in mixed precision."""
    if isinstance(optimizer, OptimizerWithMixedPrecision):
        return optimizer
    return decoration_of(optimizer._optimizer) if "_optimizer" in vars(optimizer) else None


def _decorated(
    optimizer: Any, policy: Policy, scaling: Scaling, uses_guards: bool, master_weight: bool = True
) -> OptimizerWithMixedPrecision:
    if policy.dtype == BFLOAT16 and scaling.use_dynamic_loss_scaling:
        warnings.warn("bfloat16 has the range of float32, so its loss is not scaled", stacklevel=4)
        scaling = NO_SCALING
    return OptimizerWithMixedPrecision(optimizer, policy, LossScaler(scaling), uses_guards, master_weight)


def decorate_by_level(
    optimizer: Any,
    amp_lists: AutoMixedPrecisionLists | None = None,
    level: str = "O1",
    dtype: Any = "float16",
    master_weight: bool | None = None,
    master_grad: bool = False,
    init_loss_scaling: float | None = None,
    incr_every_n_steps: int = 2000,
    decr_every_n_nan_or_inf: int = 1,
    incr_ratio: float = 2.0,
    decr_ratio: float = 0.5,
    use_dynamic_loss_scaling: bool | None = None,
    use_amp_guard: bool = False,
    use_promote: bool = False,
) -> OptimizerWithMixedPrecision:
    """Paddle's newer signature. The first scale is 65,536 for float16, and bfloat16 has none unless given."""
    policy = Policy(amp_lists, as_level(level), as_half(dtype))
    is_float16 = policy.dtype == FLOAT16
    first = (2**16 if is_float16 else 1) if init_loss_scaling is None else init_loss_scaling
    is_dynamic = is_float16 if use_dynamic_loss_scaling is None else use_dynamic_loss_scaling
    scaling = Scaling(first, incr_every_n_steps, decr_every_n_nan_or_inf, incr_ratio, decr_ratio, is_dynamic)
    return _decorated(optimizer, policy, scaling, use_amp_guard, master_weight is not False)


def decorate_by_flags(
    optimizer: Any,
    amp_lists: AutoMixedPrecisionLists | None = None,
    init_loss_scaling: float = 2**15,
    incr_every_n_steps: int = 1000,
    decr_every_n_nan_or_inf: int = 2,
    incr_ratio: float = 2.0,
    decr_ratio: float = 0.8,
    use_dynamic_loss_scaling: bool = True,
    use_pure_fp16: bool = False,
    use_fp16_guard: bool | None = None,
    use_bf16: bool = False,
    use_promote: bool = False,
) -> OptimizerWithMixedPrecision:
    """Paddle's older signature. `use_pure_fp16` means level O2, by default only inside `fp16_guard`."""
    policy = Policy(amp_lists, "O2" if use_pure_fp16 else "O1", BFLOAT16 if use_bf16 else FLOAT16)
    counts = incr_every_n_steps, decr_every_n_nan_or_inf
    scaling = Scaling(init_loss_scaling, *counts, incr_ratio, decr_ratio, use_dynamic_loss_scaling)
    return _decorated(optimizer, policy, scaling, use_fp16_guard is None or use_fp16_guard)


def decorate(*arguments: Any, **options: Any) -> OptimizerWithMixedPrecision:
    """Wraps an optimizer, so that its `minimize` trains in mixed precision.

    Paddle has two signatures with different defaults. The call is that of `decorate_by_flags` if its third
    argument is a number or it gives an option that only that has, and otherwise that of `decorate_by_level`.
    """
    has_scale = len(arguments) > 2 and not isinstance(arguments[2], str)
    if has_scale or not options.keys().isdisjoint(["use_pure_fp16", "use_fp16_guard", "use_bf16"]):
        return decorate_by_flags(*arguments, **options)
    return decorate_by_level(*arguments, **options)
