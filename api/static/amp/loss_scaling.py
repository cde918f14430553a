"""Loss scaling, which keeps small gradients above float16's underflow and backs off when one overflows."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from oarlock.arguments import as_integer, as_number
from oarlock.graph import builder, unique_name
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOAT32, HALVES, INT32, DType
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Block, Operator, Variable
from oarlock.nn.clip import Pairs
from oarlock.nn.parameters import create_global_var, update_devices, update_nestings
from oarlock.static.amp.skipping import running_statistics, skip_if
from oarlock.static.backward import as_pair, block_of
from oarlock.tensor import elementwise, reductions
from oarlock.tensor.creation import assign

_LARGEST_SCALE = float.fromhex("0x1.fffffep127")


class Scaling(NamedTuple):
    """The settings, under Paddle's names."""

    init_loss_scaling: float
    incr_every_n_steps: int
    decr_every_n_nan_or_inf: int
    incr_ratio: float
    decr_ratio: float
    use_dynamic_loss_scaling: bool

    def checked(self) -> "Scaling":
        def number(name: str, low: float, high: float) -> float:
            if not low < (value := as_number(getattr(self, name), name)) < high:
                raise ValueError(f"{name} must be above {low:g} and below {high:g}, but it is {value}")
            return float(value)

        def count(name: str) -> int:
            if not 1 <= (value := as_integer(getattr(self, name), name)) < 2**31:
                raise ValueError(f"{name} must be at least 1 and below 2**31, but it is {value}")
            return value

        first = number("init_loss_scaling", 0, _LARGEST_SCALE)
        if not self.use_dynamic_loss_scaling:
            return self._replace(init_loss_scaling=first, use_dynamic_loss_scaling=False)
        counts = count("incr_every_n_steps"), count("decr_every_n_nan_or_inf")
        return Scaling(first, *counts, number("incr_ratio", 1, math.inf), number("decr_ratio", 0, 1), True)


NO_SCALING = Scaling(1.0, 2000, 1, 2.0, 0.5, use_dynamic_loss_scaling=False)


class LossScaler:
    """Appends the ops of loss scaling. The programs that it serves share its state, by name."""

    def __init__(self, settings: Scaling) -> None:
        self.settings = settings.checked()
        self.state: dict[str, Variable] = {}

    @property
    def is_active(self) -> bool:
        return self.settings.use_dynamic_loss_scaling or self.settings.init_loss_scaling != 1

    def _variable(self, stem: str, value: float, dtype: DType) -> Variable:
        name = self.state[stem].name if stem in self.state else unique_name.generate(stem)
        self.state[stem] = create_global_var([1], value, dtype, True, name=name)
        return self.state[stem]

    def scale_variable(self) -> Variable:
        return self._variable("loss_scaling", self.settings.init_loss_scaling, FLOAT32)

    def scaled(self, loss: Variable) -> Variable:
        """The loss times the scale, unless it already follows from the scale."""
        if not self.is_active or self._is_scaled(loss):
            return loss
        # As a part of the backward pass, it is left out of a clone for testing.
        with builder.building(block=block_of(loss), role="backward"):
            wide = _widened(loss)
            return wide * _scalar(self.scale_variable()).astype(wide.dtype)

    def _is_scaled(self, loss: Variable) -> bool:
        behind = {loss.name}
        for op in reversed(block_of(loss).ops):
            if op.role != "optimize" and not behind.isdisjoint(op.output_arg_names):
                behind.update(op.input_arg_names)
        return "loss_scaling" in self.state and self.state["loss_scaling"].name in behind

    def apply(self, params_grads: Pairs, update: Callable[[Pairs], list[Operator]]) -> list[Operator]:
        """Gives `update` the unscaled gradients, and skips what it appends if any of them is not finite."""
        pairs = _given(params_grads)
        if not self.is_active or not pairs:
            return update(pairs)
        block = builder.current_block()
        with builder.building(role="optimize"):
            factor = 1 / _scalar(self.scale_variable())
            unscaled, overflows = _checked(pairs, lambda gradient: _unscaled(gradient, factor))
            first = len(block.ops)
            updates = update(unscaled)
            skip_if(overflows, first)
            if self.settings.use_dynamic_loss_scaling:
                self._adjust(overflows)
        return updates

    def guard_statistics(self, block: Block, params_grads: Pairs) -> None:
        """Keeps the running statistics of `block` still in a run where any of its gradients is not finite.

        `apply` does that too, but only for the block that it appends to.
        """
        pairs = _given(params_grads)
        if self.is_active and pairs and running_statistics(block):
            with builder.building(block=block, role="optimize"):
                _, overflows = _checked(pairs, _widened)
                skip_if(overflows, len(block.ops))

    def _adjust(self, overflows: Variable) -> None:
        """Each count is of steps in a row, and starts again when it changes the scale."""
        settings, scale = self.settings, self.scale_variable()
        good, bad = (self._variable(stem, 0, INT32) for stem in ("num_good_steps", "num_bad_steps"))
        goods, bads = choose(overflows, 0, good + 1), choose(overflows, bad + 1, 0)
        grows, shrinks = goods >= settings.incr_every_n_steps, bads >= settings.decr_every_n_nan_or_inf
        larger, smaller = scale * settings.incr_ratio, elementwise.maximum(scale * settings.decr_ratio, 1.0)
        assign(choose(shrinks, smaller, choose(grows & apply("isfinite", larger), larger, scale)), scale)
        assign(choose(grows, 0, goods), good)
        assign(choose(shrinks, 0, bads), bad)


def _given(params_grads: Pairs) -> list[tuple[Variable, Variable]]:
    return [pair for pair in map(as_pair, params_grads) if pair is not None]


def _checked(
    pairs: list[tuple[Variable, Variable]], convert: Callable[[Variable], Variable]
) -> tuple[Pairs, Variable]:
    """The pairs with their gradients converted, and whether any element of those is not finite."""
    devices, nestings = update_devices(), update_nestings()
    converted, sums = [], []
    for parameter, gradient in pairs:
        with builder.building(device=devices[parameter.name], nesting=nestings[parameter.name]):
            converted.append((parameter, convert(gradient)))
            sums.append(_sum(converted[-1][1]))
    # A sum is finite only if all its terms are, and unlike `all` it needs no tensor of flags.
    return converted, ~apply("isfinite", functools.reduce(operator.add, sums))


def _widened(x: Variable) -> Variable:
    return x.astype(FLOAT32) if x.dtype in HALVES else x


def _scalar(x: Variable) -> Variable:
    return apply("reshape", x, shape=())


def _unscaled(gradient: Variable, factor: Variable) -> Variable:
    """It is at least float32. A `<name>@GRAD` is overwritten, so that a fetch gives the true gradient."""
    wide = _widened(gradient)
    result = wide * factor.astype(wide.dtype)
    is_temporary = not gradient.persistable and gradient.block is builder.current_block()
    if is_temporary and "@GRAD" in gradient.name:
        assign(result if wide is gradient else result.astype(gradient.dtype), gradient)
    return result


def _sum(gradient: Variable) -> Variable:
    values = apply("get_tensor_from_selected_rows", gradient) if gradient.is_selected_rows() else gradient
    return reductions.sum(values)
