"""Softmax, and the loss and the metric of a classifier."""

from typing import Any

from oarlock.graph.builder import apply, cast_to
from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, INTEGERS
from oarlock.graph.ir.formula import Expression, as_index, checked, constant, exp, isnan, log, where
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.ops.reductions import positions_along
from oarlock.graph.program import Variable
from oarlock.graph.sizes import Size, at_least, format_shape, normalize_axis, same_shape

LABEL_ERROR = "label {index} is out of range: there are {limit} classes, numbered from 0"


def _row_sum(x: Variable, axis: int) -> Variable:
    return apply("sum", x, axes=(axis % x.ndim,), keepdim=True)


def _shifted(loops: Loops, x: Strided, axis: int) -> tuple[Strided, Strided]:
    """`x` less its row's maximum, so that no exponential overflows, and that maximum."""
    peaks = loops.reduce("max", x, [axis % x.rank])
    return loops.map(lambda each, peak: each - peak, x, peaks), peaks


def _log_total(loops: Loops, shifted: Strided, axis: int) -> Strided:
    # In float32 a total near 1 would round away the loss of a confident prediction.
    total = loops.reduce("sum", loops.map(exp, shifted), [axis % shifted.rank], wide=True)
    return loops.map(lambda each: log(each).astype(shifted.dtype), total)


@define_op
class Softmax(OpDefinition):
    """A row of -inf has no distribution, and gives NaN."""

    name = "softmax"

    def infer_meta(self, x: TensorMeta, *, axis: int) -> TensorMeta:
        require_dtype(x, FLOATS)
        normalize_axis(axis, x.rank)
        return x

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, axis: int) -> Strided:
        weights = loops.map(exp, _shifted(loops, x, axis)[0])
        return loops.map(
            lambda weight, total: weight / total, weights, loops.reduce("sum", weights, [axis % x.rank])
        )

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, axis: int) -> Variable:
        return out * (grad - _row_sum(grad * out, axis))


@define_op
class LogSoftmax(Softmax):
    name = "log_softmax"

    def lower(self, loops: Loops, out: TensorMeta, x: Strided, *, axis: int) -> Strided:
        shifted, _ = _shifted(loops, x, axis)
        return loops.map(
            lambda each, normalizer: each - normalizer, shifted, _log_total(loops, shifted, axis)
        )

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, axis: int) -> Variable:
        return grad - apply("exp", out) * _row_sum(grad, axis)


def _per_row(scores: TensorMeta, label: TensorMeta, axis: int) -> TensorMeta:
    require_dtype(scores, FLOATS, "the scores")
    require_dtype(label, INTEGERS, "the label")
    axis = normalize_axis(axis, scores.rank)
    shape = (*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
    if not same_shape(label.shape, shape):
        raise ValueError(
            f"there must be one label for each row of the scores: scores {format_shape(scores.shape)} "
            f"need labels {format_shape(shape)}, but they are {format_shape(label.shape)}"
        )
    return TensorMeta(shape, scores.dtype)


def _columns(loops: Loops, label: Strided, classes: Size, ignore_index: int | None) -> Strided:
    """The labels as int64, checked, with -1 for one that is ignored."""

    def column(element: Expression) -> Expression:
        given = as_index(element)
        ignored = constant(False, BOOL) if ignore_index is None else given.equals(ignore_index)
        valid = ignored | ((given >= 0) & (given < constant(classes, INT64)))
        return where(checked(valid, given, classes, LABEL_ERROR) & ~ignored, given, -1)

    return loops.map(column, label)


def _picked(loops: Loops, scores: Strided, columns: Strided, axis: int) -> Strided:
    """Each row's score in its column, or 0 where that is -1."""
    return loops.gather(scores.sliced(axis % scores.rank, 0, 1), columns, scores.strides[axis])


@define_op
class Pick(OpDefinition):
    """Each row's score for its label, or 0 if the label is `ignore_index`. `Label` has size 1 on `axis`."""

    name = "pick"
    inputs = (Slot("X"), Slot("Label"))

    def infer_meta(
        self, scores: TensorMeta, label: TensorMeta, *, axis: int, ignore_index: int
    ) -> TensorMeta:
        return _per_row(scores, label, axis)

    def lower(
        self, loops: Loops, out: TensorMeta, scores: Strided, label: Strided, *, axis: int, ignore_index: int
    ) -> Strided:
        return _picked(loops, scores, _columns(loops, label, scores.shape[axis], ignore_index), axis)

    def gradient(
        self, grad: Variable, out: Variable, scores: Variable, label: Variable, **attributes: Any
    ) -> Any:
        return apply("unpick", grad, label, scores, **attributes), None


@define_op
class Unpick(OpDefinition):
    """Zeros in the shape of `Like`, with `X` where `pick` would read."""

    name = "unpick"
    inputs = (Slot("X"), Slot("Label"), Slot("Like", "metadata"))

    def infer_meta(
        self, x: TensorMeta, label: TensorMeta, like: TensorMeta, *, axis: int, ignore_index: int | None
    ) -> TensorMeta:
        if not same_shape(x.shape, _per_row(like, label, axis).shape):
            raise ValueError(f"there must be one value for each label, but they are {x} and {label}")
        return TensorMeta(like.shape, x.dtype)

    def lower(
        self, loops: Loops, out: TensorMeta, *inputs: Strided, axis: int, ignore_index: int | None
    ) -> Strided:
        x, label, like = inputs
        classes = like.shape[axis]
        # A vector holds as many int32 as float32.
        dtype = INT32 if isinstance(classes, int) and classes < 2**31 else INT64
        return loops.map(
            lambda value, wanted, index: where(index.astype(dtype).equals(wanted.astype(dtype)), value, 0),
            x,
            _columns(loops, label, classes, ignore_index),
            positions_along(loops, like, axis),
            shape=like.shape,
        )

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, label: Variable, like: Variable, **attributes: Any
    ) -> Any:
        return apply("pick", grad, label, **attributes), None, None


@define_op
class CrossEntropy(OpDefinition):
    """Minus the `pick` of the `log_softmax`, which is `X - Peak - LogTotal`.

    Neither the op nor its gradient stores those logarithms, which are as large as the scores. `Peak` is each
    row's maximum. Any other shift would give the same logarithms, so gradients take it for a constant.
    """

    name = "cross_entropy"
    inputs = (Slot("X"), Slot("Label"))
    outputs = (Slot("Loss"), Slot("Peak"), Slot("LogTotal"))

    def infer_meta(
        self, scores: TensorMeta, label: TensorMeta, *, axis: int, ignore_index: int
    ) -> list[TensorMeta]:
        return [_per_row(scores, label, axis)] * 3

    def lower(
        self, loops: Loops, out: Any, scores: Strided, label: Strided, *, axis: int, ignore_index: int
    ) -> list[Strided]:
        def loss(column: Expression, own: Expression, peak: Expression, normalizer: Expression) -> Expression:
            return where(column < 0, 0, normalizer - (own - peak))

        columns = _columns(loops, label, scores.shape[axis], ignore_index)
        picked = _picked(loops, scores, columns, axis)
        shifted, peaks = _shifted(loops, scores, axis)
        log_totals = _log_total(loops, shifted, axis)
        return [loops.map(loss, columns, picked, peaks, log_totals), peaks, log_totals]

    def gradient(
        self, grads: list[Any], outs: list[Variable], scores: Variable, label: Variable, **attributes: Any
    ) -> Any:
        (grad, _, of_log_total), (_, peak, log_total) = grads, outs
        if grad is None and of_log_total is None:
            return None, None
        if grad is None:
            return apply("exp", scores - peak - log_total) * of_log_total, None
        counted = choose(cast_to(label, INT64) == attributes["ignore_index"], 0, grad)
        weight = counted if of_log_total is None else counted + of_log_total
        weighted = apply("exp", scores - peak - log_total) * weight
        return weighted - apply("unpick", grad, label, scores, **attributes), None


@define_op
class InTopK(OpDefinition):
    """1 for each row whose label is among its `k` highest scores, otherwise 0.

    Of equal scores the first ranks higher. A NaN ranks above any number, but is never a hit itself.
    """

    name = "in_top_k"
    inputs = (Slot("X"), Slot("Label"))

    def infer_meta(self, scores: TensorMeta, label: TensorMeta, *, k: int) -> TensorMeta:
        if k < 1 or not at_least(scores.shape[-1], k):
            raise ValueError(f"k must be from 1 to the number of classes, {scores.shape[-1]}, but it is {k}")
        return TensorMeta(_per_row(scores, label, -1).shape, FLOAT32)

    def lower(self, loops: Loops, out: TensorMeta, scores: Strided, label: Strided, *, k: int) -> Strided:
        def outranks(score: Expression, own: Expression, index: Expression, wanted: Expression) -> Expression:
            return (
                (score > own) | isnan(score) | (score.equals(own) & (index < wanted.astype(INT64)))
            ).astype(INT64)

        last = [scores.rank - 1]
        own = _picked(loops, scores, _columns(loops, label, scores.shape[-1], None), -1)
        ahead = loops.reduce(
            "sum", loops.map(outranks, scores, own, positions_along(loops, scores, -1), label), last
        )
        return loops.map(lambda count, score: ((count < k) & ~isnan(score)).astype(FLOAT32), ahead, own)

    def gradient(self, *_: Any, **__: Any) -> Any:
        return None, None
