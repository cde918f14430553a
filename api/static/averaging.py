"""Averages of the parameters, to test or export with in their place."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from oarlock import tensor
from oarlock.arguments import Array, as_number, as_variable
from oarlock.executor.runtime.executor import Executor
from oarlock.executor.runtime.scope import global_scope
from oarlock.graph import builder, unique_name
from oarlock.graph.dtypes import FLOAT32, FLOATS, INT64, DType, promote
from oarlock.graph.loaded import beside
from oarlock.graph.program import Variable
from oarlock.nn.parameters import create_global_var, update_nestings
from oarlock.saving.saved_state import restore_arrays
from oarlock.static.values import get_value

__all__ = ["ExponentialMovingAverage"]


class ExponentialMovingAverage:
    """Follows the parameters that the program has by now, except those with `do_model_average` off.

    With `thres_steps`, a count of steps n, the decay is at most (1 + n) / (10 + n).
    """

    def __init__(
        self, decay: float = 0.999, thres_steps: Variable | None = None, name: str | None = None
    ) -> None:
        if not 0 <= (decay := as_number(decay, "decay")) < 1:
            raise ValueError(f"decay must be at least 0 and below 1, but it is {decay}")
        self._decay = _state("scheduled_ema_decay_rate", decay, FLOAT32)
        self._steps = _state("@EMA_STEP_COUNTER@", 0, INT64)
        if thres_steps is not None:
            with builder.building(role="optimize"):
                count = tensor.reshape(as_variable(thres_steps, "thres_steps"), [1]).astype(FLOAT32)
                tensor.assign(tensor.minimum((count + 1) / (count + 10), decay), self._decay)
        self._pairs = [
            (each, _average_of(each, name or ""))
            for each in builder.default_main_program().all_parameters()
            if each.do_model_average and each.dtype in FLOATS
        ]
        self._set_aside: dict[str, Array] = {}

    def update(self) -> None:
        """Appends the ops that move the averages in each run. Call it after `minimize`."""
        with builder.building(role="optimize"):
            tensor.increment(self._steps)
            nestings = update_nestings()
            for parameter, average in self._pairs:
                with builder.building(nesting=nestings[parameter.name]):
                    decay = tensor.reshape(self._decay, []).astype(average.dtype)
                    tensor.assign(average * decay + parameter.astype(average.dtype) * (1 - decay), average)

    @contextmanager
    def apply(self, executor: Executor, need_restore: bool = True) -> Iterator[None]:
        """Gives the parameters in the global scope their averages, corrected for having started at 0."""
        with global_scope().lock.reading():
            decay, steps = (np.array(get_value(each)).item() for each in (self._decay, self._steps))
            if not steps:
                raise RuntimeError(
                    "there are no averages yet; call update() after minimize, and run the program"
                )
            averages = {
                each.name: np.asarray(np.array(get_value(average)) / (1 - decay**steps), each.dtype)
                for each, average in self._pairs
            }
            self._set_aside = {each.name: np.array(get_value(each)) for each, _ in self._pairs}
        restore_arrays(averages)
        try:
            yield
        finally:
            if need_restore:
                self.restore(executor)

    def restore(self, executor: Executor) -> None:
        """Gives the parameters the values that they had before the last `apply`."""
        restore_arrays({name: array.copy() for name, array in self._set_aside.items()})


def _state(name: str, value: float, dtype: DType) -> Variable:
    """Under Paddle's name, by which checkpoints hold it, unless another average of the program has that."""
    is_taken = builder.default_main_program().global_block().has_var(name)
    return create_global_var([1], value, dtype, True, name=unique_name.generate(name) if is_taken else name)


def _average_of(parameter: Variable, prefix: str) -> Variable:
    # In 16 bits, an average times 0.999 would round back to itself.
    dtype, name = promote(parameter.dtype, FLOAT32), unique_name.generate(f"{prefix}{parameter.name}_ema")
    return create_global_var(parameter.shape, 0, dtype, True, name=beside(parameter.name, name))
