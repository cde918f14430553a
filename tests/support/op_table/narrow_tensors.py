"""Tensors that are stored as small integers. Their matmuls have a test module of their own."""

import numpy as np

from oarlock.graph.builder import apply
from support.op_table.rows import FLOATS, Bad, Case, always, row


def unpack_integers(x, *, bits, is_signed, count):
    digits = np.unpackbits(x, -1, bitorder="little")[..., : count * bits].reshape(*x.shape[:-1], count, bits)
    worth = 2 ** np.arange(bits)
    worth[-1] *= -1 if is_signed else 1
    return digits @ worth


def dequantize_blocks(x, scale, zero=0, *, axis=0, block_size=0, offset=0):
    scale, zero = np.broadcast_arrays(scale, zero)
    if block_size:
        scale, zero = (
            np.repeat(each, block_size, axis).take(range(x.shape[axis]), axis) for each in (scale, zero)
        )
    return (x.astype(np.float64) - offset - zero) * scale


def fake_quantize_blocks(x, *, block_size):
    blocks = x.reshape(-1, block_size)
    step = np.abs(blocks).max(1, keepdims=True) / 127
    return (np.rint(blocks / np.where(step > 0, step, 1)) * step).reshape(x.shape)


def call_dequantize_blocks(x, scale, zero=None, *, axis=0, block_size=0, offset=0):
    return apply("dequantize_blocks", x, scale, zero, axis=axis, block_size=block_size, offset=offset)


def _bytes(dtype, *shape):
    return np.random.default_rng(len(shape)).integers(0, 256, shape, np.uint8).view(dtype)


for _is_signed, _result in ((False, "uint8"), (True, "int8")):
    row(
        f"unpack_integers_{_result}",
        lambda x, **attributes: apply("unpack_integers", x, **attributes),
        unpack_integers,
        [
            Case(_bytes("uint8", *shape), bits=bits, is_signed=_is_signed, count=count)
            for shape, bits, count in [((3, 20), 4, 40), ((2, 3, 5), 4, 7), ((9,), 2, 35), ((2, 5), 8, 4)]
        ],
        dtypes=("uint8",),
        result=always(_result),
        order=0,
        exact=True,
        bad=[
            Bad(Case((2, 3), bits=4, is_signed=True, count=7), ValueError, "do not hold 7 integers", "uint8"),
            Bad(Case((2, 3), bits=3, is_signed=True, count=2), ValueError, "2, 4 or 8", "uint8"),
            Bad(Case((2, 3), bits=4, is_signed=True, count=2), TypeError, "must be one of uint8"),
        ],
    )
row(
    "dequantize_blocks",
    call_dequantize_blocks,
    dequantize_blocks,
    [
        Case(_bytes("uint8", 3, 8), (3, 2), _bytes("uint8", 3, 2), axis=1, block_size=4),
        Case(_bytes("int8", 7, 2), (3, 2), (3, 2), axis=-2, block_size=3, offset=8),
        Case(_bytes("int8", 2, 5, 3), (1, 3, 1), axis=1, block_size=2),
        Case(_bytes("uint8", 4, 3), (1, 3), offset=128),
        Case(_bytes("uint8", 0, 4), (0, 2), axis=1, block_size=2),
    ],
    dtypes=FLOATS,
    bad=[
        Bad(Case(_bytes("uint8", 3, 8), (3, 1), axis=1, block_size=4), ValueError, r"broadcast to \[3, 2\]"),
        Bad(Case(_bytes("uint8", 3, 8), (3, 1), (1, 1)), ValueError, "shape of the scale"),
        Bad(Case((3, 8), (3, 1)), TypeError, "one of uint8, int8, but it is float32"),
    ],
)
row(
    "fake_quantize_blocks",
    lambda x, **attributes: apply("fake_quantize_blocks", x, **attributes),
    fake_quantize_blocks,
    [Case((3, 16), block_size=8), Case((2, 2, 6), block_size=3), Case((0, 4), block_size=4)],
    dtypes=FLOATS,
    # Its gradient is by definition not that of a step function.
    order=0,
    specials=lambda dtype: [
        Case(np.array([[0, 0], [np.inf, 1], [1, np.nan], [-np.inf, 0]], dtype), block_size=2)
    ],
    bad=[Bad(Case((2, 7), block_size=2), ValueError, "not whole blocks of 2")],
)
