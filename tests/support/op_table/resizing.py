"""Resizing and adaptive pooling. The references work on one axis at a time."""

import functools
import math

import numpy as np

from oarlock.nn import functional
from support.op_table.rows import Bad, Case, row


def along_each_axis(resize, x, sizes):
    for axis, size in enumerate(sizes, 2):
        lines = np.moveaxis(x, axis, -1)
        resized = [resize(line, size) for line in lines.reshape(-1, lines.shape[-1])]
        x = np.moveaxis(np.reshape(resized, (*lines.shape[:-1], size)), -1, axis)
    return x


def nearest(line, size):
    return line[np.arange(size) * len(line) // size]


def linear(line, size):
    return np.interp((np.arange(size) + 0.5) * len(line) / size - 0.5, np.arange(len(line)), line)


def pooled(combine, line, size):
    step = len(line) / size
    return [combine(line[math.floor(stop * step) : math.ceil((stop + 1) * step)]) for stop in range(size)]


def interpolate(x, size=None, scale_factor=None, mode="nearest"):
    resize = {"nearest": nearest, "linear": linear, "area": functools.partial(pooled, np.mean)}[mode]
    return along_each_axis(resize, x, size or [int(each * scale_factor) for each in x.shape[2:]])


row(
    "interpolate",
    functional.interpolate,
    interpolate,
    [
        Case((1, 2, 3), size=[5], mode="linear"),
        Case((1, 2, 2, 3), scale_factor=2),
        Case((1, 2, 7), size=[4], mode="area"),
        Case((1, 2, 5), scale_factor=0.8),
        Case((0, 2, 3), size=[5], mode="linear"),
    ],
    dtypes=("float32", "float16"),
    order=2,
    bad=[
        Bad(Case((1, 2, 3)), ValueError, "either size or scale_factor"),
        Bad(Case((1, 2, 3), size=4, mode="bilinear"), ValueError, "must have 4 axes"),
        Bad(Case((1, 2, 3), size=4, align_corners=True), ValueError, "not for 'nearest'"),
        Bad(Case((1, 2, 3), scale_factor=0.25), ValueError, "at least (1|one pixel)"),
        Bad(Case((1, 2, 3), size=4, mode="linear"), TypeError, "but it is uint8", "uint8"),
    ],
)
row(
    "adaptive_max_pool1d",
    functional.adaptive_max_pool1d,
    lambda x, output_size: along_each_axis(functools.partial(pooled, np.max), x, [output_size]),
    [Case((1, 2, 7), output_size=4)],
    dtypes=("float32",),
    exact=True,
)
