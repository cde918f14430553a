"""Tensors that are stored as small integers, with a scale for each block. They stay small in the file."""

from collections.abc import Iterator

from oarlock.graph.dtypes import INT32
from oarlock.graph.meta import TensorMeta
from oarlock.onnx.exporting.nodes import (
    OnnxTensor,
    are_known,
    as_value,
    checked_sizes,
    constant,
    counted,
    isnan,
    larger,
    node,
    reshaped,
    smaller,
    unsqueezed,
    where,
)
from oarlock.onnx.exporting.reductions import reduced
from oarlock.onnx.exporting.table import translates


@translates("unpack_integers")
def unpack_integers(out: TensorMeta, x: OnnxTensor, *, bits: int, is_signed: bool, count: int) -> OnnxTensor:
    x = checked_sizes(x, [x.size(-1) * (8 // bits) >= count])
    places = constant([2**shift for shift in range(0, 8, bits)], INT32)
    digits = node("Mod", unsqueezed(x, [-1]) // places, 2**bits)
    rows = reshaped(digits, [*x.sizes[:-1], x.size(-1) * (8 // bits)])
    numbers = node("Slice", rows, [0], [count], [-1])
    return where(numbers >= 2 ** (bits - 1), numbers - 2**bits, numbers) if is_signed else numbers


def _fits(
    x: OnnxTensor, scale: OnnxTensor, zero: OnnxTensor | None, blocked: int | None, block_size: int
) -> Iterator[OnnxTensor]:
    """The conditions of the shape rule that depend on open sizes, and that broadcasting does not check."""
    if blocked is not None and not are_known([x.size(blocked), scale.size(blocked)]):
        yield as_value(scale.size(blocked)).equals((x.size(blocked) + (block_size - 1)) // block_size)
    for first, second in zip(zero.sizes, scale.sizes, strict=True) if zero is not None else ():
        if not are_known([first, second]):
            yield as_value(first).equals(second)


@translates("dequantize_blocks")
def dequantize_blocks(
    out: TensorMeta,
    x: OnnxTensor,
    scale: OnnxTensor,
    zero: OnnxTensor | None,
    *,
    axis: int,
    block_size: int,
    offset: int,
) -> OnnxTensor:
    def spread(setting: OnnxTensor) -> OnnxTensor:
        return (
            node("Gather", setting, counted(x.size(axis)) // block_size, axis=axis) if block_size else setting
        )

    scale = checked_sizes(scale, _fits(x, scale, zero, axis % x.rank if block_size else None, block_size))
    steps = x.astype(scale.dtype) - offset if offset else x.astype(scale.dtype)
    return (steps if zero is None else steps - spread(zero).astype(scale.dtype)) * spread(scale)


@translates("fake_quantize_blocks")
def fake_quantize_blocks(out: TensorMeta, x: OnnxTensor, *, block_size: int) -> OnnxTensor:
    blocks = reshaped(x, [*x.sizes[:-1], x.size(-1) // block_size, block_size])
    # ONNX does not say what NaN does to a maximum, so a sum, which is otherwise 0, carries it.
    scales = reduced("Max", abs(blocks), [-1]) / 127 + reduced("Sum", blocks - blocks, [-1])
    steps = node("Round", blocks / scales)
    return reshaped(where(isnan(steps), 0, smaller(larger(steps, -128), 127)) * scales, x.sizes)
