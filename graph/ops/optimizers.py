"""Parameter updates. Each is a pure function; the optimizer names the inputs again as the outputs."""

from collections.abc import Mapping
from typing import Any

from oarlock.graph.builder import apply, full, shape_of
from oarlock.graph.definition import OpDefinition, Slot, SparseRule, define_op, refuse_sparse, require_dtype
from oarlock.graph.dtypes import FLOAT64, FLOATS, HALVES
from oarlock.graph.ir.formula import Expression, call, isnan, sqrt, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.kinds import SparseRows, WholeOp
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.sparse import densified, merged_in_place
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_shape


def _slots(*state: str, optional: str = "") -> tuple[tuple[Slot, ...], tuple[Slot, ...]]:
    """An update's inputs and outputs."""
    kept = [*map(Slot, state), *([Slot(optional, optional=True)] if optional else [])]
    outputs = tuple(slot._replace(name=f"{slot.name}Out") for slot in (Slot("Param"), *kept))
    return (Slot("Param"), Slot("Grad"), Slot("LearningRate", "scalar"), *kept), outputs


def _only_the_gradient(parameter: TensorMeta, gradient: TensorMeta, *others: Any, **_: Any) -> bool:
    refuse_sparse(parameter, *(each for each in others if each is not None))
    return False


def _update_every_row(
    whole: WholeOp, parameter: Variable, gradient: SparseRows, *others: Any, **_: Any
) -> list[Variable]:
    """Densifies the gradient, because state such as momentum also moves the rows that it does not list."""
    return whole.dense(parameter, densified(gradient), *others)


def _update_listed_rows(
    whole: WholeOp, parameter: Variable, gradient: SparseRows, rate: Variable, *state: Any, **_: Any
) -> list[Variable]:
    """The dense update of just the gradient's rows. State that is 0-d is shared by all rows."""
    rows, values = merged_in_place(gradient)
    given = [each for each in (parameter, *state) if each is not None]
    # Every read comes before the first write, which lets the tables be updated in place.
    before = [apply("take_rows", each, rows) if each.ndim else each for each in given]
    after = whole.dense(before[0], values, rate, *before[1:])
    return [
        apply("put_rows", table, rows, new) if table.ndim else new
        for table, new in zip(given, after, strict=True)
    ]


class Update(OpDefinition):
    """Computes a new parameter and state from the parameter, its gradient, the learning rate and state."""

    sparse_rule = SparseRule(_only_the_gradient, _update_every_row)

    def moves_only_listed_rows(self, attributes: Mapping[str, Any]) -> bool:
        """Whether a SelectedRows gradient leaves the other rows of the parameter and its state alone."""
        return False

    def infer_meta(
        self, parameter: TensorMeta, gradient: TensorMeta, rate: TensorMeta, *state: Any, **_: Any
    ) -> Any:
        require_dtype(parameter, FLOATS, "the parameter")
        require_dtype(gradient, [parameter.dtype], "the gradient")
        if not same_shape(gradient.shape, parameter.shape):
            raise ValueError(
                f"the gradient must have the parameter's shape, but they are {gradient} and {parameter}"
            )
        if rate.rank:
            raise ValueError(f"the learning rate must be a 0-d tensor, but it is {rate}")
        return [parameter, *(each for each in state if each is not None)]


def _descend(loops: Loops, parameter: Strided, direction: Strided, rate: Strided) -> Strided:
    return loops.map(
        lambda value, step, size: value - size.astype(value.dtype) * step, parameter, direction, rate
    )


def _mean(loops: Loops, old: Strided, new: Strided, kept: float) -> Strided:
    """One step of a moving average."""
    return loops.map(lambda mean, value: mean * kept + value * (1 - kept), old, new)


def _mean_square(loops: Loops, old: Strided, new: Strided, kept: float) -> Strided:
    return loops.map(lambda mean, value: mean * kept + value * value * (1 - kept), old, new)


def _times(loops: Loops, x: Strided, factor: float) -> Strided:
    return loops.map(lambda value: value * factor, x)


def _bias(loops: Loops, power: Strided, like: Strided) -> Strided:
    # Subtracting before the cast keeps the digits of a power that is close to 1.
    return loops.map(lambda value: (1 - value).astype(like.dtype), power.take_axes([]))


def _larger(x: Expression, y: Expression) -> Expression:
    return where((x > y) | isnan(x), x, y)


def _descend_rows(whole: WholeOp, parameter: Variable, gradient: SparseRows, rate: Variable) -> Any:
    """The step is linear in the gradient, so repeated rows need no merging, unless each would be rounded."""
    if parameter.dtype in HALVES:
        return _update_listed_rows(whole, parameter, gradient, rate)
    (steps,) = whole.dense(full(shape_of(gradient.values), 0, parameter.dtype), gradient.values, rate)
    return apply("add_rows", parameter, gradient.rows, steps)


@define_op
class SGD(Update):
    name = "sgd"
    sparse_rule = SparseRule(_only_the_gradient, _descend_rows)
    inputs, outputs = _slots()

    def moves_only_listed_rows(self, attributes: Mapping[str, Any]) -> bool:
        return True

    def lower(
        self, loops: Loops, out: TensorMeta, parameter: Strided, gradient: Strided, rate: Strided
    ) -> Strided:
        return _descend(loops, parameter, gradient, rate)


@define_op
class Momentum(Update):
    name = "momentum"
    inputs, outputs = _slots("Velocity")

    def lower(self, loops: Loops, out: Any, *inputs: Strided, mu: float, use_nesterov: bool) -> list[Strided]:
        parameter, gradient, rate, velocity = inputs

        def advance(moving: Strided) -> Strided:
            return loops.map(lambda speed, slope: speed * mu + slope, moving, gradient)

        velocity = advance(velocity)
        return [_descend(loops, parameter, advance(velocity) if use_nesterov else velocity, rate), velocity]


@define_op
class Adagrad(Update):
    name = "adagrad"
    sparse_rule = SparseRule(_only_the_gradient, _update_listed_rows)
    inputs, outputs = _slots("Moment")

    def moves_only_listed_rows(self, attributes: Mapping[str, Any]) -> bool:
        return True

    def lower(self, loops: Loops, out: Any, *inputs: Strided, epsilon: float) -> list[Strided]:
        parameter, gradient, rate, squares = inputs
        squares = loops.map(lambda total, slope: total + slope * slope, squares, gradient)
        direction = loops.map(lambda slope, total: slope / (sqrt(total) + epsilon), gradient, squares)
        return [_descend(loops, parameter, direction, rate), squares]


@define_op
class RMSProp(Update):
    """With `MeanGrad` it is centred: it divides by the gradient's deviation."""

    name = "rmsprop"
    inputs, outputs = _slots("Moment", "MeanSquare", optional="MeanGrad")

    def lower(
        self, loops: Loops, out: Any, *inputs: Any, rho: float, epsilon: float, momentum: float
    ) -> list[Strided]:
        def variance(square: Expression, mean: Expression) -> Expression:
            # Under a steady gradient, rounding can take the difference below 0.
            return where(square < mean * mean, 0, square - mean * mean)

        def advance(speed: Expression, slope: Expression, spread: Expression, size: Expression) -> Expression:
            return speed * momentum + size.astype(speed.dtype) * slope / sqrt(spread + epsilon)

        parameter, gradient, rate, velocity, square, mean = inputs
        square = _mean_square(loops, square, gradient, rho)
        means = [] if mean is None else [_mean(loops, mean, gradient, rho)]
        spread = loops.map(variance, square, *means) if means else square
        velocity = loops.map(advance, velocity, gradient, spread, rate)
        return [loops.map(lambda value, step: value - step, parameter, velocity), velocity, square, *means]


@define_op
class Adadelta(Update):
    name = "adadelta"
    inputs, outputs = _slots("AvgSquaredGrad", "AvgSquaredUpdate")

    def lower(self, loops: Loops, out: Any, *inputs: Strided, rho: float, epsilon: float) -> list[Strided]:
        def scaled(slope: Expression, of_slopes: Expression, of_steps: Expression) -> Expression:
            return sqrt((of_steps + epsilon) / (of_slopes + epsilon)) * slope

        parameter, gradient, rate, slopes, steps = inputs
        slopes = _mean_square(loops, slopes, gradient, rho)
        direction = loops.map(scaled, gradient, slopes, steps)
        return [
            _descend(loops, parameter, direction, rate),
            slopes,
            _mean_square(loops, steps, direction, rho),
        ]


def _adam_on_rows(whole: WholeOp, *inputs: Any, lazy_mode: bool = False, **_: float) -> list[Variable]:
    return (_update_listed_rows if lazy_mode else _update_every_row)(whole, *inputs)


def _adam_direction(
    loops: Loops, mean: Strided, square: Strided, power1: Strided, power2: Strided, epsilon: float
) -> Strided:
    """The bias-corrected first moment over the root of the second, with one division for each element."""

    def direction(first: Expression, second: Expression, bias1: Expression, bias2: Expression) -> Expression:
        return sqrt(bias2) / bias1 * (first / (sqrt(second) + sqrt(bias2) * epsilon))

    return loops.map(direction, mean, square, _bias(loops, power1, mean), _bias(loops, power2, mean))


@define_op
class Adam(Update):
    """`Beta1Pow` and `Beta2Pow` hold each beta to the power of the number of the coming step.

    With `Moment2Max` it is AMSGrad. With `lazy_mode`, the rows that a SelectedRows gradient lacks keep their
    values and their moments.
    """

    name = "adam"
    sparse_rule = SparseRule(_only_the_gradient, _adam_on_rows)
    inputs, outputs = _slots("Moment1", "Moment2", "Beta1Pow", "Beta2Pow", optional="Moment2Max")

    def moves_only_listed_rows(self, attributes: Mapping[str, Any]) -> bool:
        return bool(attributes.get("lazy_mode"))

    def lower(
        self, loops: Loops, out: Any, *inputs: Any, beta1: float, beta2: float, epsilon: float, **_: Any
    ) -> list[Strided]:
        parameter, gradient, rate, mean, square, power1, power2, peak = inputs
        mean, square = _mean(loops, mean, gradient, beta1), _mean_square(loops, square, gradient, beta2)
        peaks = [] if peak is None else [loops.map(_larger, square, peak)]
        direction = _adam_direction(loops, mean, peaks[0] if peaks else square, power1, power2, epsilon)
        parameter = _descend(loops, parameter, direction, rate)
        return [parameter, mean, square, _times(loops, power1, beta1), _times(loops, power2, beta2), *peaks]


@define_op
class AdamW(Adam):
    """Adam, on a parameter that has first shrunk by `coeff` times the learning rate."""

    name = "adamw"

    def lower(self, loops: Loops, out: Any, *inputs: Any, **attributes: Any) -> list[Strided]:
        parameter, _, rate, *_ = inputs
        shrunk = _descend(loops, parameter, parameter, _times(loops, rate, attributes["coeff"]))
        return super().lower(loops, out, shrunk, *inputs[1:], **attributes)


@define_op
class Adamax(Update):
    name = "adamax"
    inputs, outputs = _slots("Moment", "InfNorm", "Beta1Pow")

    def lower(
        self, loops: Loops, out: Any, *inputs: Strided, beta1: float, beta2: float, epsilon: float
    ) -> list[Strided]:
        parameter, gradient, rate, mean, peak, power = inputs
        mean = _mean(loops, mean, gradient, beta1)
        peak = loops.map(
            lambda slope, old: _larger(call("abs", slope), old * beta2 + epsilon), gradient, peak
        )
        direction = loops.map(lambda x, y, bias: x / (y * bias), mean, peak, _bias(loops, power, mean))
        return [_descend(loops, parameter, direction, rate), mean, peak, _times(loops, power, beta1)]


def _sum_of_squares(loops: Loops, x: Strided) -> Strided:
    squares = loops.map(lambda value: value.astype(FLOAT64) * value.astype(FLOAT64), x)
    return loops.reduce("sum", squares, range(x.rank)).take_axes([])


@define_op
class Lamb(Update):
    """Adam's direction plus `weight_decay` times the parameter, with the parameter's norm if it `adapts`."""

    name = "lamb"
    inputs, outputs = _slots("Moment1", "Moment2", "Beta1Pow", "Beta2Pow")

    def lower(
        self,
        loops: Loops,
        out: Any,
        *inputs: Strided,
        beta1: float,
        beta2: float,
        epsilon: float,
        weight_decay: float,
        adapts: bool,
    ) -> list[Strided]:
        parameter, gradient, rate, old_mean, old_square, power1, power2 = inputs

        def advance() -> list[Strided]:
            moments = (
                _mean(loops, old_mean, gradient, beta1),
                _mean_square(loops, old_square, gradient, beta2),
            )
            direction = _adam_direction(loops, *moments, power1, power2, epsilon)
            return [
                loops.map(lambda step, value: step + value * weight_decay, direction, parameter),
                *moments,
            ]

        def trusted(size: Expression, own: Expression, of_step: Expression) -> Expression:
            return size.astype(FLOAT64) * where((own > 0) & (of_step > 0), sqrt(own / of_step), 1)

        if adapts:
            # The norm's pass computes the direction for itself, so that the update can overwrite the moments.
            sums = [_sum_of_squares(loops, each) for each in (parameter, advance()[0])]
            rate = loops.map(trusted, rate, *sums)
        direction, mean, square = advance()
        parameter = _descend(loops, parameter, direction, rate)
        return [parameter, mean, square, _times(loops, power1, beta1), _times(loops, power2, beta2)]
