"""Activations, and the loss, that are ops of their own."""

import numpy as np

from oarlock.nn import functional
from support.op_table.rows import FLOATS, Case, row, special_values


def tails(dtype):
    """Where a result is tiny, and must still be right relative to its size."""
    return [Case(np.concatenate([special_values(dtype), np.array([-80, -17, -9, -1e-4, 1e-4], dtype)]))]


def binary_cross_entropy(x, label):
    return -(label * np.maximum(np.log(x), -100) + (1 - label) * np.maximum(np.log1p(-x), -100))


row(
    "softplus",
    functional.softplus,
    lambda x: np.logaddexp(0, x),
    [Case((67,))],
    dtypes=FLOATS[:3],
    specials=tails,
    order=2,
)
row(
    "elu",
    lambda x: functional.elu(x, 1.5),
    lambda x: np.where(x > 0, x, 1.5 * np.expm1(x)),
    [Case((67,))],
    dtypes=FLOATS[:3],
    specials=tails,
    order=2,
)
row(
    "binary_cross_entropy",
    lambda x, label: functional.binary_cross_entropy(x, label, reduction="none"),
    binary_cross_entropy,
    [Case((67,), (67,))],
    dtypes=FLOATS[:3],
    domain=(0.1, 0.9),
    specials=lambda dtype: [
        Case(np.array([0, 0, 1, 1, 1e-4, 2, np.nan], dtype), np.array([0, 1, 0, 1, 0, 1, 1], dtype))
    ],
    signed_zeros=False,
)
