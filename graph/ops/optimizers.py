"""Parameter updates. Each is a pure function; the optimizer names the inputs again as the outputs."""

from typing import Any

from oarlock.graph.builder import append_op, apply, full, shape_of
from oarlock.graph.definition import OpDefinition, Slot, SparseRule, define_op, refuse_sparse, require_dtype
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.formula import Expression, sqrt
from oarlock.graph.kinds import SparseRows, WholeOp
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.sparse import densified
from oarlock.graph.sizes import same_shape
from oarlock.graph.strided import Loops, Strided
from oarlock.graph.variable import Variable

_COMMON = (Slot("Param"), Slot("Grad"), Slot("LearningRate", "scalar"))


def _only_the_gradient(parameter: TensorMeta, gradient: TensorMeta, *others: TensorMeta, **_: Any) -> bool:
    refuse_sparse(parameter, *others)
    return False


def _update_every_row(
    whole: WholeOp, parameter: Variable, gradient: SparseRows, *others: Any, **_: Any
) -> Any:
    """State moves the rows that the gradient lacks too."""
    return whole.dense(parameter, densified(gradient), *others)


class Update(OpDefinition):
    """Takes the parameter, its gradient, the learning rate and the state. Yields the first and the last."""

    sparse_rule = SparseRule(_only_the_gradient, _update_every_row)

    def infer_meta(
        self, parameter: TensorMeta, gradient: TensorMeta, rate: TensorMeta, *state: TensorMeta, **_: Any
    ) -> Any:
        require_dtype(parameter, FLOATS, "the parameter")
        require_dtype(gradient, [parameter.dtype], "the gradient")
        if not same_shape(gradient.shape, parameter.shape):
            raise ValueError(
                f"the gradient must have the parameter's shape, but they are {gradient} and {parameter}"
            )
        if rate.rank:
            raise ValueError(f"the learning rate must be a 0-d tensor, but it is {rate}")
        return [parameter, *state]


def _descend(loops: Loops, parameter: Strided, direction: Strided, rate: Strided) -> Strided:
    return loops.map(
        lambda value, step, size: value - size.astype(value.dtype) * step, parameter, direction, rate
    )


def _descend_rows(whole: WholeOp, parameter: Variable, gradient: SparseRows, rate: Variable) -> Variable:
    """The step is linear in the gradient, so repeated rows need no merging."""
    (steps,) = whole.dense(full(shape_of(gradient.values), 0, parameter.dtype), gradient.values, rate)
    return apply("index_add", parameter, gradient.rows, steps, axis=0)


@define_op
class SGD(Update):
    name = "sgd"
    sparse_rule = SparseRule(_only_the_gradient, _descend_rows)
    inputs = _COMMON
    outputs = (Slot("ParamOut"),)

    def lower(
        self, loops: Loops, out: TensorMeta, parameter: Strided, gradient: Strided, rate: Strided
    ) -> Strided:
        return _descend(loops, parameter, gradient, rate)


@define_op
class Momentum(Update):
    name = "momentum"
    inputs = (*_COMMON, Slot("Velocity"))
    outputs = (Slot("ParamOut"), Slot("VelocityOut"))

    def lower(
        self,
        loops: Loops,
        out: Any,
        parameter: Strided,
        gradient: Strided,
        rate: Strided,
        velocity: Strided,
        *,
        mu: float,
        use_nesterov: bool,
    ) -> list[Strided]:
        def advance(moving: Strided) -> Strided:
            return loops.map(lambda speed, slope: speed * mu + slope, moving, gradient)

        velocity = advance(velocity)
        return [_descend(loops, parameter, advance(velocity) if use_nesterov else velocity, rate), velocity]


def _adam_on_rows(
    whole: WholeOp,
    parameter: Variable,
    gradient: SparseRows,
    rate: Variable,
    *state: Variable,
    lazy_mode: bool = False,
    **_: float,
) -> Any:
    if not lazy_mode:
        return _update_every_row(whole, parameter, gradient, rate, *state)
    # Merged into their first occurrences, the values keep their shape, so a step needs no new bind.
    rows, positions = append_op("first_rows", [gradient.rows], {}).outputs
    zeros = full(shape_of(gradient.values), 0, parameter.dtype)
    merged = apply("index_add", zeros, positions, gradient.values, axis=0)
    tables, powers = (parameter, *state[:2]), state[2:]
    before = [apply("take_rows", table, rows) for table in tables]
    *after, power1, power2 = whole.dense(before[0], merged, rate, *before[1:], *powers)
    # Every read comes before the first write, which lets the tables be updated in place.
    changes = [new - old for new, old in zip(after, before, strict=True)]
    updated = (apply("add_rows", table, rows, change) for table, change in zip(tables, changes, strict=True))
    return [*updated, power1, power2]


@define_op
class Adam(Update):
    """`Beta1Pow` and `Beta2Pow` hold each beta to the power of the number of the coming step.

    With `lazy_mode`, the rows that a SelectedRows gradient lacks keep their values and their moments.
    """

    name = "adam"
    sparse_rule = SparseRule(_only_the_gradient, _adam_on_rows)
    inputs = (*_COMMON, Slot("Moment1"), Slot("Moment2"), Slot("Beta1Pow"), Slot("Beta2Pow"))
    outputs = tuple(Slot(f"{slot.name}Out") for slot in (inputs[0], *inputs[3:]))

    def lower(
        self,
        loops: Loops,
        out: Any,
        parameter: Strided,
        gradient: Strided,
        rate: Strided,
        *state: Strided,
        beta1: float,
        beta2: float,
        epsilon: float,
        lazy_mode: bool = False,
    ) -> list[Strided]:
        def step(value: Expression, mean: Expression, square: Expression, *scalars: Expression) -> Expression:
            size = scalars[0].astype(value.dtype)
            # Subtracting before the cast keeps the digits of a power that is close to 1.
            bias1, bias2 = ((1 - power).astype(value.dtype) for power in scalars[1:])
            correction = sqrt(bias2)
            return value - size * correction / bias1 * (mean / (sqrt(square) + correction * epsilon))

        mean, square, power1, power2 = state
        mean = loops.map(lambda old, slope: old * beta1 + slope * (1 - beta1), mean, gradient)
        square = loops.map(lambda old, slope: old * beta2 + slope * slope * (1 - beta2), square, gradient)
        return [
            loops.map(step, parameter, mean, square, rate, power1.take_axes([]), power2.take_axes([])),
            mean,
            square,
            loops.map(lambda power: power * beta1, power1),
            loops.map(lambda power: power * beta2, power2),
        ]
