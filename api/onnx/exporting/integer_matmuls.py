"""The matmul and the convolution of 8-bit integers.

The left operand is made unsigned and so is the right, since ONNX Runtime has that pair for both ops and its
sums of that pair do not saturate.
"""

from typing import Any

from oarlock.graph.dtypes import INT32, UINT8
from oarlock.graph.meta import TensorMeta
from oarlock.onnx.exporting.nodes import OnnxTensor, are_known, constant, expanded, node, reshaped
from oarlock.onnx.exporting.table import translates
from oarlock.onnx.exporting.windows import sliding_over


def _unsigned(operand: OnnxTensor, zero: OnnxTensor | None) -> tuple[OnnxTensor, OnnxTensor]:
    """An operand and a zero point of uint8 that have the same difference."""
    zero = constant(0, operand.dtype) if zero is None else zero
    if operand.dtype == UINT8:
        return operand, zero
    return (operand.astype(INT32) + 128).astype(UINT8), (zero.astype(INT32) + 128).astype(UINT8)


def _is_one_number(zero: OnnxTensor | None) -> bool:
    return zero is None or all(size == 1 for size in zero.shape)


@translates("integer_matmul", widens=False)
def integer_matmul(
    out: TensorMeta, x: OnnxTensor, y: OnnxTensor, x_zero: OnnxTensor | None, y_zero: OnnxTensor | None
) -> OnnxTensor:
    if _is_one_number(x_zero) and (_is_one_number(y_zero) or y.rank == 2):
        (left, left_zero), (right, right_zero) = _unsigned(x, x_zero), _unsigned(y, y_zero)
        right_zero = reshaped(right_zero, [] if _is_one_number(y_zero) else [y.size(1)])
        return node("MatMulInteger", left, right, reshaped(left_zero, []), right_zero, dtype=INT32)
    # ONNX Runtime takes no other shapes of zero points.
    pairs = ((x, x_zero), (y, y_zero))
    return node(
        "MatMul",
        *(each.astype(INT32) - (zero.astype(INT32) if zero is not None else 0) for each, zero in pairs),
    )


@translates("integer_conv2d", widens=False)
def integer_conv2d(
    out: TensorMeta,
    x: OnnxTensor,
    filter: OnnxTensor,
    x_zero: OnnxTensor | None,
    filter_zero: OnnxTensor | None,
    *,
    groups: int,
    **attributes: Any,
) -> OnnxTensor:
    sliding = sliding_over(x, filter.sizes[2:], **attributes)
    (image, image_zero), (weights, weight_zero) = _unsigned(x, x_zero), _unsigned(filter, filter_zero)
    image_zero, options = reshaped(image_zero, []), {"group": groups, **sliding.options()}
    if are_known(sliding.pads):
        options["pads"] = sliding.pads
    else:
        image = node("Pad", image, [0, 0, *sliding.befores, 0, 0, *sliding.afters], image_zero)

    def convolved(*weights_and_zero: OnnxTensor) -> OnnxTensor:
        return node(
            "ConvInteger",
            image,
            weights_and_zero[0],
            image_zero,
            *weights_and_zero[1:],
            dtype=INT32,
            **options,
        )

    if _is_one_number(filter_zero):
        return convolved(weights, reshaped(weight_zero, []))
    # ONNX Runtime takes only one zero point for the filter. The zero points are a filter too.
    return convolved(weights) - convolved(expanded(reshaped(weight_zero, [-1, 1, 1, 1]), filter.sizes))
