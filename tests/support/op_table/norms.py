"""Normalization, and dropout where it is not random."""

import numpy as np

from oarlock.nn import functional
from support.op_table.rows import Bad, Case, row

DTYPES = ("float32", "float64", "float16")


def standardized(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon) if x.size else x


def layer_norm(x, weight=1, bias=0, *, sizes, epsilon=1e-5):
    shift = np.reshape(bias, sizes) if np.ndim(bias) else bias
    return standardized(x, tuple(range(-len(sizes), 0)), epsilon) * weight + shift


def batch_norm(x, weight, bias, mean=None, variance=None, *, data_format="NCHW"):
    rows = x if data_format == "NHWC" else np.moveaxis(x, 1, -1)
    y = (
        standardized(rows, tuple(range(x.ndim - 1)))
        if mean is None
        else (rows - mean) / np.sqrt(variance + 1e-5)
    )
    return y * weight + bias if data_format == "NHWC" else np.moveaxis(y * weight + bias, -1, 1)


def group_norm(x, weight, bias, *, groups):
    y = standardized(x.reshape(len(x), groups, np.prod(x.shape[1:]) // groups), 2).reshape(x.shape)
    return y * weight[:, None] + bias[:, None]


row(
    "layer_norm",
    lambda x, *affine, sizes, **options: functional.layer_norm(x, sizes, *affine, **options),
    layer_norm,
    [
        Case((3, 5), (5,), (5,), sizes=(5,)),
        Case((2, 3, 2), (3, 2), (6,), sizes=(3, 2), epsilon=0.1),
        Case((19,), sizes=(19,)),
        Case((0, 5), (5,), (5,), sizes=(5,)),
    ],
    dtypes=DTYPES,
    order=2,
    bad=[
        Bad(Case((3, 5), sizes=(4,)), ValueError, "normalized_shape"),
        Bad(Case((3, 5), sizes=(5,), epsilon=-1), ValueError, "epsilon cannot be negative"),
        Bad(Case((3, 5), sizes=(5,)), TypeError, "but it is int32", "int32"),
    ],
)
row(
    "batch_norm",
    lambda x, weight, bias, mean=None, variance=None, **options: functional.batch_norm(
        x, mean, variance, weight, bias, training=mean is None, **options
    ),
    batch_norm,
    [
        Case((2, 3, 2, 2), (3,), (3,)),
        Case((2, 2, 3), (3,), (3,), (3,), (3,), data_format="NHWC"),
        Case((0, 3, 2, 2), (3,), (3,)),
    ],
    dtypes=DTYPES,
    domain=[(-3, 3), (-1, 1), (-1, 1), (-1, 1), (0.5, 2)],
    order=2,
    bad=[Bad(Case((2, 3), (4,), (3,)), ValueError, r"the weight must have shape \[3\]")],
)
row(
    "group_norm",
    lambda x, weight, bias, groups: functional.group_norm(x, groups, weight=weight, bias=bias),
    group_norm,
    [Case((2, 4, 3), (4,), (4,), groups=2), Case((0, 4, 3), (4,), (4,), groups=2)],
    dtypes=("float32", "float16"),
)
row(
    "dropout",
    functional.dropout,
    lambda x, p, **_: x * (1 - p),
    [Case((2, 5), p=0.25, training=False, mode="downscale_in_infer"), Case((2, 5), p=1), Case((), p=0)],
    dtypes=DTYPES,
    bad=[
        Bad(Case((2,), p=1.5), ValueError, "from 0 to 1"),
        Bad(Case((2,), mode="upscale"), ValueError, "'upscale_in_train' or 'downscale_in_infer'"),
        Bad(Case((2,), axis=1), ValueError, "axis 1 is out of range"),
    ],
)
