"""Layer and batch normalization, and dropout. An `is_test` attribute is set by `clone(for_test=True)`."""

from collections.abc import Sequence
from typing import Any

from oarlock.graph.builder import apply, cast_to, full, shape_of
from oarlock.graph.definition import LayoutKeepingOp, OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType, promote
from oarlock.graph.ir.formula import Expression, constant, position, sqrt, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided, in_logical_order
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.random import fraction_is_at_least
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Shape, Size, derive, format_shape, normalize_axis, product, same_shape

_AFFINE = (Slot("Scale", optional=True), Slot("Bias", optional=True))
# Bits of the fraction that is compared with a dropout's probability.
DROPOUT_BITS = 32


def statistics_dtype(dtype: DType) -> DType:
    """The dtype of a norm's statistics and parameters. A variance would overflow float16."""
    return promote(dtype, FLOAT32)


def _check(x: TensorMeta, epsilon: float, shape: Shape, **parameters: TensorMeta | None) -> None:
    require_dtype(x, FLOATS)
    if not epsilon >= 0:
        raise ValueError(f"epsilon cannot be negative, but it is {epsilon}")
    for what, meta in parameters.items():
        if meta is not None:
            require_dtype(meta, [statistics_dtype(x.dtype)], f"the {what}")
            if not same_shape(meta.shape, shape):
                raise ValueError(f"the {what} must have shape {format_shape(shape)}, but it is {meta}")


def _count(shape: Shape, axes: Sequence[int]) -> Size:
    """The number of elements along `axes`, but at least 1, so that empty statistics are 0 and not NaN."""
    return derive(max, product(shape[axis] for axis in axes), 1)


def _moments(loops: Loops, x: Strided, axes: Sequence[int]) -> tuple[Strided, Strided]:
    """The mean and the variance, in two passes, because a mean of squares would suffer cancellation."""
    count = _count(x.shape, axes)

    def mean_of(terms: Strided) -> Strided:
        totals = loops.reduce("sum", terms, axes, wide=True)
        return loops.map(lambda total: (total / constant(count, total.dtype)).astype(x.dtype), totals)

    mean = mean_of(x)
    return mean, mean_of(loops.map(lambda each, centre: (each - centre) * (each - centre), x, mean))


def _moments_in_one_pass(loops: Loops, x: Strided, axes: Sequence[int]) -> tuple[Strided, Strided]:
    """For float32. The squares are exact in float64 and are summed there, so their mean has bits to spare.

    With a mean of m standard deviations, cancellation costs the variance about m^2 * 1e-14 of its value.
    Rounding the mean to float32 already moves each normalized element by more, up to m * 6e-8.
    """
    count = constant(_count(x.shape, axes), FLOAT64)
    totals, squares = (loops.reduce(kind, x, axes, wide=True) for kind in ("sum", "sum_of_squares"))

    def variance(total: Expression, of_squares: Expression) -> Expression:
        difference = of_squares - total.astype(FLOAT64) / count * total.astype(FLOAT64)
        return (where(difference < 0, 0, difference) / count).astype(FLOAT32)

    mean = loops.map(lambda total: (total.astype(FLOAT64) / count).astype(FLOAT32), totals)
    return mean, loops.map(variance, totals, squares)


def _or_constant(loops: Loops, given: Strided | None, value: float, dtype: DType) -> Strided:
    return loops.map(lambda: constant(value, dtype), shape=()) if given is None else given


def _total(x: Variable, axes: Sequence[int], keepdim: bool = True) -> Variable:
    return apply("sum", x, axes=tuple(axes), keepdim=keepdim)


def _plus(gradient: Variable, other: Variable | None) -> Variable:
    return gradient if other is None else gradient + other


def _through_statistics(
    x: Variable, mean: Variable, of_mean: Variable, of_variance: Variable, axes: Sequence[int], **phase: bool
) -> Variable:
    """What the gradients of its mean and variance add to that of `x`."""
    share = apply("statistics_share", x, axes=tuple(axes), **phase)
    # Not `x - mean`: the planner would share that with the sums' pass, and have to store it.
    return of_mean * share + (mean - x) * (of_variance * share * -2)


@define_op
class StatisticsShare(OpDefinition):
    """One element's weight in a mean along `axes`. With `is_test` it is 0: the statistics are stored ones."""

    name = "statistics_share"
    inputs = (Slot("X", "metadata"),)

    def infer_meta(self, x: TensorMeta, **_: Any) -> TensorMeta:
        return TensorMeta((), x.dtype)

    def lower(
        self, loops: Loops, out: TensorMeta, x: Strided, *, axes: tuple[int, ...], is_test: bool = False
    ) -> Strided:
        return loops.map(lambda: int(not is_test) / constant(_count(x.shape, axes), out.dtype), shape=())


@define_op
class LayerNorm(OpDefinition):
    """Normalizes along the axes from `axis` on. `Scale` and `Bias` have the shape of those axes."""

    name = "layer_norm"
    inputs = (Slot("X"), *_AFFINE)
    outputs = (Slot("Y"), Slot("Mean"), Slot("Variance"))

    def infer_meta(
        self, x: TensorMeta, scale: TensorMeta | None, bias: TensorMeta | None, *, axis: int, epsilon: float
    ) -> list[TensorMeta]:
        axis = normalize_axis(axis, x.rank)
        _check(x, epsilon, x.shape[axis:], weight=scale, bias=bias)
        per_row = TensorMeta((*x.shape[:axis], *[1] * (x.rank - axis)), statistics_dtype(x.dtype))
        return [x, per_row, per_row]

    def lower(
        self,
        loops: Loops,
        out: Any,
        x: Strided,
        scale: Strided | None,
        bias: Strided | None,
        *,
        axis: int,
        epsilon: float,
    ) -> list[Strided]:
        mean, variance = _moments(loops, x, range(axis % x.rank, x.rank))
        y = loops.map(
            # Multiplying by the reciprocal would miss quotients that are exact, such as 41 / 41.
            lambda each, centre, spread, gain, shift: (each - centre) / spread * gain + shift,
            x,
            mean,
            loops.map(lambda each: sqrt(each + epsilon), variance),
            _or_constant(loops, scale, 1, x.dtype),
            _or_constant(loops, bias, 0, x.dtype),
        )
        return [y, mean, variance]

    def gradient(
        self,
        grads: list[Any],
        outs: list[Variable],
        x: Variable,
        scale: Variable | None,
        bias: Variable | None,
        *,
        axis: int,
        epsilon: float,
    ) -> Any:
        (grad, of_mean, of_variance), (_, mean, variance) = grads, outs
        rows, axes, x = range(axis % x.ndim), range(axis % x.ndim, x.ndim), cast_to(x, mean.dtype)
        grad = _gradient_or_zeros(grad, x)
        scaled = grad if scale is None else grad * scale
        total, moment = _total(scaled, axes), _total(scaled * (x - mean), axes)
        factor = apply("rsqrt", variance + epsilon)
        of_mean = _plus(-total * factor, of_mean)
        of_variance = _plus(moment * factor * factor * factor * -0.5, of_variance)
        return (
            scaled * factor + _through_statistics(x, mean, of_mean, of_variance, axes),
            _total(grad * (x - mean) * factor, rows, keepdim=False),
            _total(grad, rows, keepdim=False),
        )


def _gradient_or_zeros(grad: Variable | None, x: Variable) -> Variable:
    """`grad`, or zeros if it is None, as it is when a second gradient reaches only the statistics."""
    return full(shape_of(x), 0, x.dtype) if grad is None else cast_to(grad, x.dtype)


@define_op
class BatchNorm(LayoutKeepingOp):
    """Normalizes each channel, along all axes but `axis`. Every other tensor has one element a channel.

    With `is_test` it uses `Mean` and `Variance`, if it has them, and otherwise the batch's own statistics.
    It returns those that it used, and leaves it to other ops to keep running averages.
    """

    name = "batch_norm"
    inputs = (Slot("X"), *_AFFINE, Slot("Mean", optional=True), Slot("Variance", optional=True))
    outputs = (Slot("Y"), Slot("SavedMean"), Slot("SavedVariance"))

    def infer_meta(
        self, x: TensorMeta, *others: TensorMeta | None, axis: int, epsilon: float, is_test: bool
    ) -> list[TensorMeta]:
        scale, bias, mean, variance = others
        per_channel = TensorMeta((x.shape[normalize_axis(axis, x.rank)],), statistics_dtype(x.dtype))
        _check(x, epsilon, per_channel.shape, weight=scale, bias=bias, mean=mean, variance=variance)
        if (mean is None) != (variance is None):
            raise ValueError("it needs both a running mean and a running variance, or neither")
        return [x, per_channel, per_channel]

    def lower(
        self, loops: Loops, out: Any, x: Strided, *others: Any, axis: int, epsilon: float, is_test: bool
    ) -> list[Strided]:
        scale, bias, mean, variance = others
        x, axis = x.take_axes(out[0].memory_order), out[0].memory_order.index(axis % x.rank)
        is_stored = is_test and mean is not None

        def spread(per_channel: Strided) -> Strided:
            return per_channel.take_axes([*range(per_channel.rank), *[None] * (x.rank - axis - 1)])

        if not is_stored:
            moments_of = (
                _moments_in_one_pass if loops.backend.sums_squares and x.dtype == FLOAT32 else _moments
            )
            moments = moments_of(loops, x, [other for other in range(x.rank) if other != axis])
            mean, variance = (each.take_axes([axis]) for each in moments)
        scale, bias = _or_constant(loops, scale, 1, x.dtype), _or_constant(loops, bias, 0, x.dtype)
        factor = loops.map(lambda gain, each: gain / sqrt(each + epsilon), scale, variance)
        if is_stored:
            bias = loops.map(lambda shift, centre, gain: shift - centre * gain, bias, mean, factor)
        else:
            x = loops.map(lambda each, centre: each - centre, x, spread(mean))
        y = loops.map(lambda each, gain, shift: each * gain + shift, x, spread(factor), spread(bias))
        return [in_logical_order(y, out[0]), mean, variance]

    def gradient(
        self,
        grads: list[Any],
        outs: list[Variable],
        x: Variable,
        *others: Variable | None,
        axis: int,
        epsilon: float,
        is_test: bool,
    ) -> Any:
        (grad, of_mean, of_variance), (_, mean, variance), (scale, _, stored, _) = grads, outs, others
        axes, x = [other for other in range(x.ndim) if other != axis % x.ndim], cast_to(x, mean.dtype)
        grad = _gradient_or_zeros(grad, x)

        def spread(per_channel: Variable) -> Variable:
            return apply("unsqueeze", per_channel, axes=tuple(range(1, x.ndim - axis % x.ndim)))

        moment = _total(grad * (x - spread(mean)), axes, keepdim=False)
        total = _total(grad, axes, keepdim=False)
        factor = apply("rsqrt", variance + epsilon)
        gain, of_scale = factor if scale is None else factor * scale, moment * factor
        of_mean = _plus(-total * gain, of_mean)
        of_variance = _plus(of_scale * gain * factor * -0.5, of_variance)
        if is_test and stored is not None:
            return grad * spread(gain), of_scale, total, of_mean, of_variance
        # A test clone may keep this gradient, and then switches it to the stored statistics too.
        phase = {} if stored is None else {"is_test": False}
        indirect = _through_statistics(x, spread(mean), spread(of_mean), spread(of_variance), axes, **phase)
        return grad * spread(gain) + indirect, of_scale, total, None, None


def is_kept(key: Expression, number: Expression, p: float) -> Expression:
    """Whether dropout keeps the element with that number. Attention's kernels draw by this formula too."""
    return fraction_is_at_least(key, number, DROPOUT_BITS, p)


@define_op
class Dropout(LayoutKeepingOp):
    """`X * scale`, or 0 with probability `p`. With `is_test` it is `X * test_scale`, and needs no `Key`.

    The mask varies along `axes` only. The mask follows from the key, so the gradient computes the same one
    again.
    """

    name = "dropout"
    inputs = (Slot("X"), Slot("Key", optional=True))
    training_inputs = ("Key",)

    def infer_meta(self, x: TensorMeta, key: TensorMeta | None, *, is_test: bool, **_: Any) -> TensorMeta:
        require_dtype(x, FLOATS)
        if not is_test and (key is None or key.dtype != INT64 or key.rank):
            raise ValueError("in training it needs a key, which is a 0-d int64 tensor")
        return x

    def lower(
        self,
        loops: Loops,
        out: TensorMeta,
        x: Strided,
        key: Strided,
        *,
        p: float,
        axes: tuple[int, ...],
        scale: float,
        test_scale: float,
        is_test: bool,
    ) -> Strided:
        if is_test and test_scale == 1:
            return x
        elements = x.take_axes(out.memory_order)
        if is_test:
            return in_logical_order(loops.map(lambda each: each * test_scale, elements), out)
        # Numbered in logical order, so that the mask does not depend on the layout.
        shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
        numbers = loops.map(position, shape=shape).take_axes(out.memory_order)
        mask = loops.map(lambda seed, number: is_kept(seed, number, p), key, numbers)
        return in_logical_order(
            loops.map(lambda each, kept: where(kept, each * scale, 0), elements, mask), out
        )

    def gradient(self, grad: Variable, out: Variable, x: Variable, key: Any, **attributes: Any) -> Any:
        return apply("dropout", grad, key, **attributes), None
