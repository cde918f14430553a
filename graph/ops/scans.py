"""Running sums, products and extremes along an axis."""

import math
from collections.abc import Sequence
from typing import Any

from oarlock.graph.builder import apply, full
from oarlock.graph.definition import OpDefinition, Slot, define_op, require_dtype
from oarlock.graph.dtypes import ALL, FLOATS, INT64, NUMBERS, DType, accumulator_dtype
from oarlock.graph.ir.calls import Scan, ScanKind
from oarlock.graph.ir.loops import Loops
from oarlock.graph.ir.views import Buffer, Strided
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis, product, same_shape


class _Scan(OpDefinition):
    """Floats are accumulated in float64, and integers in int64."""

    accepts: Any = NUMBERS
    kind: ScanKind

    def infer_meta(self, x: TensorMeta, *, axis: int, **_: Any) -> TensorMeta:
        require_dtype(x, self.accepts)
        normalize_axis(axis, x.rank)
        return TensorMeta(x.shape, x.dtype)

    def lower(self, loops: Loops, out: TensorMeta, *operands: Strided, axis: int, **options: bool) -> Strided:
        return _lower_scan(loops, self.kind, operands, axis, **options)

    def required_call(self, dtype: DType) -> Scan:
        return _scan_call(self.kind, Buffer((1, 1, 1), dtype).whole())


def _scan_call(kind: ScanKind, elements: Strided, factors: Strided | None = None, **options: bool) -> Scan:
    return Scan(
        result=Buffer(elements.shape, INT64 if kind.finds_positions else elements.dtype),
        accumulator=accumulator_dtype(elements.dtype),
        kind=kind,
        elements=elements,
        factors=factors,
        **options,
    )


def _lower_scan(
    loops: Loops, kind: ScanKind, operands: Sequence[Strided], axis: int, **options: Any
) -> Strided:
    shape, axis = operands[0].shape, axis % operands[0].rank
    folded = (product(shape[:axis]), shape[axis], product(shape[axis + 1 :]))
    elements, *factors = (loops.reshape(loops.contiguous(each), folded) for each in operands)
    return loops.reshape(loops.call(_scan_call(kind, elements, *factors, **options)), shape)


def _previous(x: Variable, axis: int, first: float, reverse: bool = False) -> Variable:
    """For each element, the one before it along `axis`, or with `reverse` the one after."""
    pads = [0] * (2 * x.ndim)
    pads[2 * (axis % x.ndim) + reverse] = 1
    padded = apply("pad", x, full((), first, x.dtype), pads=pads)
    start, end = (1, None) if reverse else (None, -1)
    return apply("reshape_like", apply("slice", padded, axis=axis, start=start, end=end, step=1), x)


@define_op
class Cumsum(_Scan):
    """An `exclusive` sum leaves the element itself out, and a `reverse` one runs from the end."""

    name = "cumsum"
    kind = ScanKind.SUM

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, *, reverse: bool, **attributes: Any
    ) -> Any:
        return apply("cumsum", grad, reverse=not reverse, **attributes)


@define_op
class Cumprod(_Scan):
    name = "cumprod"
    kind = ScanKind.PRODUCT

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, axis: int) -> Variable:
        # This form has no division, so zeros need no special case.
        later = apply("linear_scan", grad, _previous(x, axis, 0, reverse=True), axis=axis, reverse=True)
        return _previous(out, axis, 1) * later


@define_op
class Logcumsumexp(_Scan):
    name = "logcumsumexp"
    kind = ScanKind.LOG_SUM_EXP
    accepts = FLOATS

    def gradient(self, grad: Variable, out: Variable, x: Variable, *, axis: int) -> Variable:
        def share(part: Variable, whole: Variable) -> Variable:
            """exp(part - whole), which is at most 1, and is 0 where `part` is -inf."""
            return apply("exp", part - choose(part == -math.inf, 0, whole))

        decay = share(out, _previous(out, axis, math.inf, reverse=True))
        return share(x, out) * apply("linear_scan", grad, decay, axis=axis, reverse=True)


@define_op
class LinearScan(_Scan):
    """out[i] = X[i] + Factor[i] * out[i - 1], or with `reverse` out[i + 1]. The first factor is not used."""

    name = "linear_scan"
    kind = ScanKind.LINEAR
    inputs = (Slot("X"), Slot("Factor"))
    accepts = FLOATS

    def infer_meta(self, x: TensorMeta, factor: TensorMeta, *, axis: int, reverse: bool) -> TensorMeta:  # type: ignore[override]
        if factor.dtype != x.dtype or not same_shape(factor.shape, x.shape):
            raise ValueError(f"there must be a factor for each element of {x}, but they are {factor}")
        return super().infer_meta(x, axis=axis)

    def gradient(
        self, grad: Variable, out: Variable, x: Variable, factor: Variable, *, axis: int, reverse: bool
    ) -> Any:
        following = _previous(factor, axis, 0, not reverse)
        total = apply("linear_scan", grad, following, axis=axis, reverse=not reverse)
        return total, total * _previous(out, axis, 0, reverse)


@define_op
class RunningExtreme(_Scan):
    """Where the `largest` or smallest element so far is. Of equals the last wins, and NaN beats a number."""

    name = "running_extreme"
    kind = ScanKind.ARGMAX
    accepts = ALL

    def infer_meta(self, x: TensorMeta, *, axis: int, **_: Any) -> TensorMeta:
        return TensorMeta(super().infer_meta(x, axis=axis).shape, INT64)

    def lower(self, loops: Loops, out: TensorMeta, *operands: Strided, axis: int, **options: bool) -> Strided:
        return _lower_scan(loops, ScanKind.ARGMAX if options["largest"] else ScanKind.ARGMIN, operands, axis)
