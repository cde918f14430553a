"""Tensors that are stored as small integers, with a scale for each block."""

from oarlock.graph.dtypes import UINT8, WIDE_FLOATS
from oarlock.graph.meta import TensorMeta
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.reference.registration import array_kernel


@array_kernel("unpack_integers", [UINT8])
def unpack_integers(
    context: DeviceContext, out: TensorMeta, x: Array, *, bits: int, is_signed: bool, count: int
) -> Array:
    xp, levels = context.xp, 2**bits
    digits = [x.astype("int16") // 2**shift % levels for shift in range(0, 8, bits)]
    numbers = xp.stack(digits, -1).reshape(*x.shape[:-1], x.shape[-1] * len(digits))[..., :count]
    return xp.where(numbers >= levels // 2, numbers - levels, numbers) if is_signed else numbers


@array_kernel("dequantize_blocks", WIDE_FLOATS)
def dequantize_blocks(
    context: DeviceContext,
    out: TensorMeta,
    x: Array,
    scale: Array,
    zero: Array | None,
    *,
    axis: int,
    block_size: int,
    offset: int,
) -> Array:
    xp = context.xp

    def spread(setting: Array) -> Array:
        return xp.take(setting, xp.arange(x.shape[axis]) // block_size, axis) if block_size else setting

    if not x.size:
        return x
    steps = x.astype(out.dtype) - offset
    return (steps if zero is None else steps - spread(zero).astype(out.dtype)) * spread(scale)


@array_kernel("fake_quantize_blocks", WIDE_FLOATS)
def fake_quantize_blocks(context: DeviceContext, out: TensorMeta, x: Array, *, block_size: int) -> Array:
    if not x.size:
        return x
    xp, blocks = context.xp, x.reshape(-1, block_size)
    scales = xp.abs(blocks).max(-1, keepdims=True) / 127
    steps = xp.rint(blocks / scales)
    # Adding 0 turns a negative zero into the positive one that an integer gives.
    return ((xp.where(xp.isnan(steps), x.dtype.type(0), xp.clip(steps, -128, 127)) + 0) * scales).reshape(
        x.shape
    )
