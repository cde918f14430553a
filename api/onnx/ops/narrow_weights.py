"""Weights of 2, 4 or 8 bits with a scale for each block: ONNX's int4 tensors, and ONNX Runtime's ops."""

import math
from collections.abc import Sequence
from typing import Literal

from oarlock import tensor
from oarlock.graph.builder import apply, size_of
from oarlock.graph.dtypes import BYTES, FLOATS, UINT8
from oarlock.graph.program import Variable
from oarlock.graph.sizes import normalize_axis
from oarlock.onnx.table import imports

# At accuracy level 4, activations are rounded to 8 bits in blocks of these sizes. The level allows blocks as
# large as the weights', which are less accurate.
_LEAST_ROUNDED, _MOST_ROUNDED = 8, 32
_TAKING_FOUR_BITS = (
    *("Cast", "DequantizeLinear", "Identity", "Reshape", "Shape", "Transpose"),
    *("com.microsoft.DequantizeLinear", "com.microsoft.GatherBlockQuantized"),
)


def unpacked(packed: Variable, bits: int, count: int, is_signed: bool = False) -> Variable:
    return apply("unpack_integers", packed, bits=bits, is_signed=is_signed, count=count)


def four_bit_tensor(packed: Variable, shape: Sequence[int], is_signed: bool) -> Variable:
    """An int4 or a uint4 tensor of the file, with an 8-bit dtype."""
    numbers = unpacked(packed, 4, shape[-1] if shape else 1, is_signed)
    return numbers if shape else numbers.reshape([])


def is_four_bits(x: Variable) -> bool:
    """Whether it is a `four_bit_tensor`, or only moves the elements of one."""
    while x.dtype in BYTES and x.op is not None and x.op.type in ("reshape", "transpose", "assign"):
        x = x.op.input_variables[0]
    return x.op is not None and x.op.type == "unpack_integers"


def refuse_four_bits(op_name: str, inputs: Sequence[Variable | None]) -> None:
    """Any other op would take such a tensor for 8-bit, and `QuantizeLinear` would then saturate too late."""
    if op_name not in _TAKING_FOUR_BITS and any(each is not None and is_four_bits(each) for each in inputs):
        raise NotImplementedError("4-bit integers")


def dequantized(
    x: Variable, scale: Variable, zero: Variable | None, axis: int, block_size: int, offset: int = 0
) -> Variable:
    return apply("dequantize_blocks", x, scale, zero, axis=axis, block_size=block_size, offset=offset)


@imports("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Variable,
    b: Variable,
    scales: Variable,
    zeros: Variable | None = None,
    groups: Variable | None = None,
    bias: Variable | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Variable:
    """`groups` gives the block of each step of depth, in place of its position."""
    if min(K, N, block_size) < 1:
        raise ValueError(f"K, N and block_size must be positive, but they are {K}, {N} and {block_size}")
    if 0 in b.shape:  # That stands for a weight of zeros.
        result = tensor.zeros([*(size_of(a, axis) for axis in range(a.ndim - 1)), N], a.dtype)
        return result if bias is None else result + bias
    blocks = -(-K // block_size)
    values = unpacked(b.reshape([N, -(-blocks * block_size * bits // 8)]), bits, K)
    if zeros is not None:
        is_packed = zeros.dtype not in FLOATS
        zeros = zeros.reshape([N, -(-blocks * bits // 8) if is_packed else blocks])
        zeros = unpacked(zeros, bits, blocks) if is_packed else zeros
    scales, offset = scales.reshape([N, blocks]), 2 ** (bits - 1) if zeros is None else 0
    if groups is not None:
        scales, block_size = tensor.gather(scales, groups[:K], 1), 0
        zeros = None if zeros is None else tensor.gather(zeros, groups[:K], 1)
    weights = dequantized(values, scales, zeros, 1, block_size, offset)
    # Only weights of fewer than 8 bits are multiplied faster as integers.
    rounded = math.gcd(K, block_size, _MOST_ROUNDED)
    if accuracy_level == 4 and bits < 8 and groups is None and rounded >= _LEAST_ROUNDED:
        a = apply("fake_quantize_blocks", a, block_size=rounded)
    result = tensor.matmul(a, weights, transpose_y=True)
    return result if bias is None else result + bias


@imports("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Variable,
    indices: Variable,
    scales: Variable,
    zeros: Variable | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Variable:
    """An index that is out of range gives zeros."""
    axis, offset = normalize_axis(gather_axis, data.ndim), 0
    if not is_four_bits(data):
        if data.dtype != UINT8 or data.shape[-1] < 0 or scales.shape[-1] < 0:
            raise NotImplementedError(f"data of type {data.dtype}, or of an unknown width")
        is_blocked = normalize_axis(quantize_axis, data.ndim) == data.ndim - 1
        data = unpacked(data, bits, data.shape[-1] * 8 // bits if is_blocked else scales.shape[-1])
        offset = 2 ** (bits - 1) if zeros is None else 0
        zeros = None if zeros is None else unpacked(zeros, bits, scales.shape[-1])
    size = size_of(data, axis)
    is_valid = (indices >= -size) & (indices < size)
    table = dequantized(data, scales, zeros, quantize_axis, block_size, offset)
    rows = apply("gather", table, tensor.where(is_valid, indices, 0), axis=axis)
    trailing = list(range(indices.ndim, indices.ndim + data.ndim - axis - 1))
    return tensor.where(tensor.unsqueeze(is_valid, trailing) if trailing else is_valid, rows, 0)
