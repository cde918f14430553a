"""Convolution and pooling. The references visit one window at a time."""

import math

import numpy as np

from oarlock.nn import functional
from support.op_table.rows import FLOATS, Bad, Case, always, row


def pair(value):
    return (value, value) if isinstance(value, int) else tuple(value)


def margins(padding, sizes, spans, strides):
    """(before, after) for the rows and the columns."""
    if padding == "SAME":
        axes = zip(sizes, spans, strides, strict=True)
        totals = [max((math.ceil(size / step) - 1) * step + span - size, 0) for size, span, step in axes]
        return [(total // 2, total - total // 2) for total in totals]
    numbers = np.ravel(0 if padding == "VALID" else padding)
    if numbers.size == 8:
        numbers = numbers[4:] if numbers[6:].any() else numbers[2:6]
    return np.repeat(numbers, 4 // numbers.size).reshape(2, 2).tolist()


def in_either_format(reference):
    def wrapped(x, *others, data_format="NCHW", **attributes):
        if data_format == "NCHW":
            return reference(x, *others, **attributes)
        return reference(x.transpose(0, 3, 1, 2), *others, **attributes).transpose(0, 2, 3, 1)

    return wrapped


@in_either_format
def conv2d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    (down, across), (tall, wide) = pair(stride), pair(dilation)
    spans = ((weight.shape[2] - 1) * tall + 1, (weight.shape[3] - 1) * wide + 1)
    x = np.pad(x, [(0, 0), (0, 0), *margins(padding, x.shape[2:], spans, (down, across))])
    patches = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))[
        :, :, ::down, ::across, ::tall, ::wide
    ]
    parts = zip(np.split(patches, groups, 1), np.split(weight, groups), strict=True)
    result = np.concatenate([np.einsum("ncyxij,ocij->noyx", *part) for part in parts], 1)
    return result if bias is None else result + bias[:, None, None]


def pool(combine, x, kernel_size, stride=None, padding=0, ceil_mode=False):
    """`combine(pixels of a window, its area with the padding)` for each window."""
    window, strides = pair(kernel_size), pair(stride or kernel_size)

    def spans(size, length, step, margin):
        start, end = -margin[0], size + margin[1]
        count = (math.ceil if ceil_mode else math.floor)((end - start - length) / step) + 1
        return [(first, min(first + length, end)) for first in range(start, size, step)][:count]

    rows, columns = map(spans, x.shape[2:], window, strides, margins(padding, x.shape[2:], window, strides))
    result = np.empty((*x.shape[:2], len(rows), len(columns)))
    for y, (top, bottom) in enumerate(rows):
        for z, (left, right) in enumerate(columns):
            pixels = x[:, :, max(top, 0) : bottom, max(left, 0) : right]
            result[:, :, y, z] = combine(pixels, (bottom - top) * (right - left))
    return result


@in_either_format
def max_pool2d(x, **pooling):
    return pool(lambda pixels, _: pixels.max((2, 3)), x, **pooling)


@in_either_format
def max_pool2d_mask(x, **pooling):
    """No two samples are equal, so each maximum is on one pixel."""
    maxima = max_pool2d(x, **pooling)
    return (maxima[..., None] == x.reshape(*x.shape[:2], 1, 1, -1)).argmax(-1)


@in_either_format
def avg_pool2d(x, exclusive=True, divisor_override=None, **pooling):
    def mean(pixels, area):
        return pixels.sum((2, 3)) / (divisor_override or (math.prod(pixels.shape[2:]) if exclusive else area))

    return pool(mean, x, **pooling)


def special_images(dtype):
    values = [math.nan, 1, -math.inf, -math.inf, 2, math.inf, -math.inf, -math.inf, -math.inf, 3, 4, math.nan]
    return [Case(np.array(values).astype(dtype).reshape(1, 2, 1, 6), kernel_size=2, padding=[1, 0, 0, 0])]


row(
    "conv2d",
    functional.conv2d,
    conv2d,
    [
        Case((2, 2, 4, 3), (3, 2, 2, 2), (3,), padding=1),
        Case((1, 4, 5, 4), (2, 2, 2, 3), stride=(2, 1), padding=[0, 1, 2, 1], groups=2),
        Case((1, 5, 4, 2), (2, 2, 3, 2), stride=2, padding="SAME", data_format="NHWC"),
        Case(
            (1, 2, 7, 6),
            (2, 2, 2, 2),
            stride=(2, 3),
            dilation=(3, 2),
            padding=[[0, 0], [0, 0], [1, 0], [0, 1]],
        ),
        Case((2, 3, 4, 4), (6, 1, 3, 2), padding="SAME", dilation=(1, 2), groups=3),
        Case((2, 3, 5, 4), (3, 1, 3, 2), stride=2, padding=1, groups=3),
        Case((2, 1, 4, 5), (3, 1, 2, 3), padding=(1, 0)),
        Case((2, 3, 2, 2), (2, 3, 1, 1), padding="VALID"),
        Case((2, 1, 3, 3), (1, 1, 3, 3)),
        Case((3, 19, 9, 11), (35, 19, 1, 2), (35,), stride=3, padding=(2, 0)),
        Case((0, 2, 3, 3), (2, 2, 2, 2)),
    ],
    dtypes=(*FLOATS, "int32"),
    domain=(-1, 1),
    order=2,
    bad=[
        Bad(Case((1, 3, 4, 4), (2, 2, 1, 1)), ValueError, "the input has 3 channels, but .* reads 2"),
        Bad(Case((1, 4, 4, 4), (3, 2, 1, 1), groups=2), ValueError, "3 output channels do not divide into 2"),
        Bad(Case((1, 2, 4, 3), (2, 2, 2, 3), dilation=2), ValueError, "spans 5 columns, but .* has only 3"),
        Bad(Case((2, 4, 4), (2, 2, 1, 1)), ValueError, "must have 4 axes"),
        Bad(Case((1, 2, 4, 4), (2, 2, 1)), ValueError, "the filter must have 4 axes"),
        Bad(
            Case((1, 2, 4, 4), (2, 2, 1, 1), stride=0),
            ValueError,
            "strides must be two numbers of at least 1",
        ),
        Bad(Case((1, 2, 4, 4), (2, 2, 1, 1), padding=-1), ValueError, "none negative"),
        Bad(Case((1, 2, 4, 4), (2, 2, 1, 1), padding=[1, 2, 3]), ValueError, "1, 2 or 4 integers"),
        Bad(Case((1, 2, 4, 4), (2, 2, 1, 1), padding=[[0, 0], [1, 1]] * 2), ValueError, "cannot be padded"),
        Bad(Case((1, 2, 4, 4), (2, 2, 1, 1), data_format="NCWH"), ValueError, "'NCHW' or 'NHWC'"),
    ],
)

POOLINGS = [
    Case((2, 2, 4, 5), kernel_size=2),
    Case((1, 2, 6, 4), kernel_size=3, stride=2, padding=1, ceil_mode=True),
    Case((1, 5, 4, 2), kernel_size=(3, 2), stride=(2, 1), padding="SAME", data_format="NHWC"),
    Case((1, 2, 6, 7), kernel_size=1, stride=2, ceil_mode=True),
    Case((2, 1, 5, 7), kernel_size=(3, 2), stride=(1, 3), padding=[2, 0, 0, 1]),
    Case((1, 2, 2, 3), kernel_size=3, stride=2, ceil_mode=True),
    Case((2, 35, 7, 6), kernel_size=(7, 6)),
    Case((0, 2, 2, 2), kernel_size=2),
]
BAD_POOLINGS = [
    Bad(Case((1, 2, 2, 5), kernel_size=3), ValueError, "spans 3 rows, but .* has only 2"),
    Bad(Case((1, 2, 0, 5), kernel_size=2, padding=1), ValueError, "height and width must be two numbers of"),
    Bad(Case((1, 2, 4, 4), kernel_size=2, padding=2), ValueError, "must be smaller than the window"),
    Bad(Case((1, 2, 4, 4), kernel_size=(2, 2, 2)), ValueError, "kernel_size must be one integer or two"),
    Bad(Case((1, 2, 4, 4), kernel_size=2, padding="VALID", ceil_mode=True), ValueError, "must be False"),
    Bad(Case((1, 2, 4, 4), kernel_size=2), TypeError, "but it is int32", "int32"),
]
row(
    "max_pool2d",
    functional.max_pool2d,
    max_pool2d,
    POOLINGS,
    dtypes=FLOATS,
    order=2,
    specials=special_images,
    exact=True,
    bad=BAD_POOLINGS,
)
row(
    "max_pool2d_mask",
    lambda x, **pooling: functional.max_pool2d(x, return_mask=True, **pooling)[1],
    max_pool2d_mask,
    POOLINGS[1:3],
    dtypes=("float32", "float16"),
    result=always("int32"),
    order=0,
)
row(
    "avg_pool2d",
    functional.avg_pool2d,
    avg_pool2d,
    [
        *POOLINGS,
        Case((1, 2, 6, 4), kernel_size=3, stride=2, padding=1, ceil_mode=True, exclusive=False),
        Case((1, 2, 4, 4), kernel_size=3, stride=1, padding=[0, 2, 1, 0], exclusive=False),
        Case((1, 2, 4, 4), kernel_size=2, padding=1, divisor_override=3),
    ],
    dtypes=FLOATS,
    order=2,
    specials=special_images,
    bad=[*BAD_POOLINGS, Bad(Case((1, 2, 4, 4), kernel_size=2, divisor_override=0), ValueError, "positive")],
)
