"""Loss scaling for a program that is built under `auto_cast`."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from oarlock.compat.out_of_scope import refusing
from oarlock.executor.runtime.scope import global_scope
from oarlock.graph.dtypes import BFLOAT16, FLOAT16
from oarlock.graph.program import Operator, Variable
from oarlock.kernels.tensor import Tensor
from oarlock.static.amp.decorator import OptimizerWithMixedPrecision, decoration_of, require_optimizer
from oarlock.static.amp.fp16_lists import Policy
from oarlock.static.amp.loss_scaling import NO_SCALING, LossScaler, Scaling
from oarlock.static.backward import block_of

__all__ = ["GradScaler"]

# The keys of `state_dict` for the variables of a `LossScaler`.
_KEYS = {"loss_scaling": "scale", "num_good_steps": "incr_count", "num_bad_steps": "decr_count"}


def _getter(name: str) -> Callable[["GradScaler"], Any]:
    return lambda self: getattr(self._scaler.settings, name)


def _setter(name: str) -> Callable[["GradScaler", Any], None]:
    def set_it(self: "GradScaler", value: Any) -> None:
        if self._scaler.state:
            raise RuntimeError(f"{name} is built into the program; set it before calling scale")
        self._scaler.settings = self._scaler.settings._replace(**{name: value}).checked()

    return set_it


class GradScaler:
    """`scaler.minimize(optimizer, scaler.scale(loss))` trains with loss scaling."""

    step = refusing("GradScaler.step")
    update = refusing("GradScaler.update")
    unscale_ = refusing("GradScaler.unscale_")

    is_use_dynamic_loss_scaling = _getter("use_dynamic_loss_scaling")
    get_init_loss_scaling, set_init_loss_scaling = _getter("init_loss_scaling"), _setter("init_loss_scaling")
    get_incr_ratio, set_incr_ratio = _getter("incr_ratio"), _setter("incr_ratio")
    get_decr_ratio, set_decr_ratio = _getter("decr_ratio"), _setter("decr_ratio")
    get_incr_every_n_steps = _getter("incr_every_n_steps")
    set_incr_every_n_steps = _setter("incr_every_n_steps")
    get_decr_every_n_nan_or_inf = _getter("decr_every_n_nan_or_inf")
    set_decr_every_n_nan_or_inf = _setter("decr_every_n_nan_or_inf")

    def __init__(
        self,
        enable: bool = True,
        init_loss_scaling: float = 2.0**16,
        incr_ratio: float = 2.0,
        decr_ratio: float = 0.5,
        incr_every_n_steps: int = 2000,
        decr_every_n_nan_or_inf: int = 1,
        use_dynamic_loss_scaling: bool = True,
    ) -> None:
        counts = incr_every_n_steps, decr_every_n_nan_or_inf
        scaling = Scaling(init_loss_scaling, *counts, incr_ratio, decr_ratio, use_dynamic_loss_scaling)
        self._scaler = LossScaler(scaling if enable else NO_SCALING)

    def is_enable(self) -> bool:
        return self._scaler.is_active

    def scale(self, var: Variable) -> Variable:
        """The loss times the scale. For a program in bfloat16, dynamic scaling switches itself off."""
        ops = (op for block in block_of(var).program.blocks for op in block.ops)
        dtypes = {op.wanted_precision.dtype for op in ops if op.wanted_precision}
        is_new = self._scaler.settings.use_dynamic_loss_scaling and not self._scaler.state
        if is_new and BFLOAT16 in dtypes and FLOAT16 not in dtypes:
            warnings.warn("bfloat16 has the range of float32, so its loss is not scaled", stacklevel=2)
            self._scaler = LossScaler(NO_SCALING)
        return self._scaler.scaled(var)

    def minimize(
        self, optimizer: Any, *arguments: Any, **options: Any
    ) -> tuple[list[Operator], list[tuple[Variable, Variable]]]:
        """The optimizer's `minimize`. If it comes from `static.amp.decorate`, this replaces its scaling."""
        require_optimizer(optimizer)
        if (decoration := decoration_of(optimizer)) is None:
            optimizer = OptimizerWithMixedPrecision(optimizer, Policy(None, "O0", FLOAT16), self._scaler)
        else:
            decoration._scaler = self._scaler
        updates, pairs = optimizer.minimize(*arguments, **options)
        return updates, pairs

    def _tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for stem, variable in self._scaler.state.items():
            if (held := global_scope().held(variable.name)) is None:
                raise RuntimeError(f"the scope has no value for {variable.name!r}; run the startup program")
            tensors[_KEYS[stem]] = held
        return tensors

    def state_dict(self) -> dict[str, Any]:
        """The settings, with the scale and its counts as the current global scope holds them."""
        if not self.is_enable():
            return {}
        state = self._scaler.settings._asdict() | {"incr_count": 0, "decr_count": 0}
        state["scale"] = np.array([state.pop("init_loss_scaling")], np.float32)
        with global_scope().lock.reading():
            held = {key: tensor.numpy() for key, tensor in self._tensors().items()}
        return state | {key: array if key == "scale" else array.item() for key, array in held.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Sets the scale and its counts. The settings stay those that the program was built with."""
        if not self.is_enable():
            return
        if not (tensors := self._tensors()):
            raise RuntimeError("the scaler has no state yet; call minimize and run the startup program first")
        if missing := sorted(tensors.keys() - state_dict.keys()):
            raise ValueError(f"the state does not fit this scaler: it lacks {missing}")
        arrays = {key: np.array(state_dict[key], each.dtype).reshape(1) for key, each in tensors.items()}

        def write() -> None:
            for key, array in arrays.items():
                tensors[key].set(array)

        global_scope().write_whole([each.name for each in self._scaler.state.values()], write)
