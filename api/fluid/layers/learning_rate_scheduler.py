"""Learning rates that the program computes from a count of its own runs. A clone for testing has neither."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from oarlock import tensor
from oarlock.arguments import as_integer, as_number
from oarlock.graph import builder
from oarlock.graph.dtypes import FLOAT32, FLOAT64, INT64
from oarlock.graph.program import Variable
from oarlock.nn.parameters import create_global_var
from oarlock.optimizer.settings import non_negative, positive

__all__ = [
    "autoincreased_step_counter",
    "cosine_decay",
    "exponential_decay",
    "inverse_time_decay",
    "linear_lr_warmup",
    "natural_exp_decay",
    "noam_decay",
    "piecewise_decay",
    "polynomial_decay",
]

Rate = float | Variable


def autoincreased_step_counter(counter_name: str | None = None, begin: int = 1, step: int = 1) -> Variable:
    """State that starts at `begin - 1`, and to which each run adds `step`. A name's first use sets it up."""
    name, block = counter_name or "@STEP_COUNTER@", builder.default_main_program().global_block()
    if not block.has_var(name):
        counter = create_global_var([1], as_integer(begin, "begin") - 1, INT64, True, name=name)
        with builder.building(block=block):
            tensor.increment(counter, as_integer(step, "step"))
    return block.var(name)


@contextmanager
def _counting(begin: int = 0) -> Iterator[Variable]:
    """The number of this run, in float64. The ops in the `with` block count as the optimizer's."""
    with builder.building(role="optimize"):
        yield autoincreased_step_counter("@LR_DECAY_COUNTER@", begin).astype(FLOAT64)


def _decay_step_counter(begin: int = 0) -> Variable:
    """Scripts import this private name to write schedules of their own."""
    with _counting(begin) as step:
        return step.astype(FLOAT32)


def _kept(rate: Variable, name: str) -> Variable:
    """The rate as state, under the name by which scripts fetch it, unless another schedule has that."""
    if builder.default_main_program().global_block().has_var(name):
        return rate
    return tensor.assign(rate, create_global_var([1], 0, rate.dtype, True, name=name))


def _periods(step: Variable, decay_steps: float, staircase: bool) -> Variable:
    periods = step / positive(decay_steps, "decay_steps")
    return tensor.floor(periods) if staircase else periods


def exponential_decay(
    learning_rate: Rate, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Variable:
    with _counting() as step:
        factor = tensor.pow(tensor.full([1], decay_rate, FLOAT64), _periods(step, decay_steps, staircase))
        return (factor * learning_rate).astype(FLOAT32)


def natural_exp_decay(
    learning_rate: Rate, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Variable:
    with _counting() as step:
        factor = tensor.exp(_periods(step, decay_steps, staircase) * -decay_rate)
        return (factor * learning_rate).astype(FLOAT32)


def inverse_time_decay(
    learning_rate: Rate, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Variable:
    with _counting() as step:
        return (learning_rate / (_periods(step, decay_steps, staircase) * decay_rate + 1)).astype(FLOAT32)


def polynomial_decay(
    learning_rate: Rate,
    decay_steps: float,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
) -> Variable:
    """With `cycle`, the end moves on by `decay_steps` each time that it is passed."""
    with _counting() as step:
        periods = _periods(step, decay_steps, False)
        done = periods / tensor.maximum(tensor.ceil(periods), 1) if cycle else tensor.minimum(periods, 1)
        return ((1 - done) ** power * (learning_rate - end_learning_rate) + end_learning_rate).astype(FLOAT32)


def piecewise_decay(boundaries: Sequence[int], values: Sequence[float]) -> Variable:
    """The value of the first boundary that has not been reached, or the last value."""
    if len(values) != len(boundaries) + 1:
        raise ValueError(f"{len(boundaries)} boundaries need {len(boundaries) + 1} values, not {len(values)}")
    with _counting() as step:
        rate = tensor.full([1], values[-1], FLOAT32)
        for boundary, value in reversed(list(zip(boundaries, values[:-1], strict=True))):
            rate = tensor.where(step < as_number(boundary, "a boundary"), as_number(value, "a value"), rate)
        return _kept(rate, "learning_rate")


def noam_decay(d_model: float, warmup_steps: float, learning_rate: Rate = 1.0) -> Variable:
    with _counting(1) as step:
        factor = tensor.minimum(step**-0.5, step * positive(warmup_steps, "warmup_steps") ** -1.5)
        return (factor * learning_rate / math.sqrt(positive(d_model, "d_model"))).astype(FLOAT32)


def cosine_decay(learning_rate: Rate, step_each_epoch: int, epochs: int) -> Variable:
    with _counting() as step:
        epoch = tensor.floor(step / positive(step_each_epoch, "step_each_epoch"))
        factor = (tensor.cos(epoch * (math.pi / positive(epochs, "epochs"))) + 1) / 2
        return (factor * learning_rate).astype(FLOAT32)


def linear_lr_warmup(learning_rate: Rate, warmup_steps: int, start_lr: float, end_lr: float) -> Variable:
    """A line from `start_lr` towards `end_lr`, and from `warmup_steps` on, `learning_rate`."""
    length = non_negative(warmup_steps, "warmup_steps")
    with _counting() as step:
        rising = (step * ((end_lr - start_lr) / (length or 1)) + start_lr).astype(FLOAT32)
        return _kept(tensor.where(step < length, rising, learning_rate), "learning_rate_warmup")
