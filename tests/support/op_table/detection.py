"""Ops on the boxes of object detectors."""

import numpy as np

from oarlock import ops
from support.op_table.rows import Bad, Case, always, row, scalar


def _overlap(first, second):
    shared = np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0).prod()
    return shared and shared / (np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2]) - shared)


def _suppress_one_by_one(boxes, scores, limit, overlap, floor=-np.inf):
    found = []
    for image, label in np.ndindex(scores.shape[:2]):
        kept, own = [], scores[image, label]
        for box in np.argsort(-own, kind="stable"):
            is_apart = all(_overlap(boxes[image, box], boxes[image, each]) <= overlap for each in kept)
            if is_apart and own[box] > floor and len(kept) < limit:
                kept.append(box)
        found += [(image, label, box) for box in kept]
    return np.array(found, "int64").reshape(-1, 3)


def _number(value):
    return np.array(value, "float32")


row(
    "non_max_suppression",
    lambda *inputs: ops.apply("non_max_suppression", *inputs, *[None] * (5 - len(inputs))),
    _suppress_one_by_one,
    [
        Case((2, 40, 4), (2, 3, 40), scalar(99), _number(0.01), _number(-1)),
        Case((1, 30, 4), (1, 2, 30), scalar(4), _number(0)),
        Case((1, 5, 4), (1, 2, 5), scalar(0), _number(0.5)),
    ],
    dtypes=("float32",),
    result=always("int64"),
    order=0,
    fed_shape=True,
    bad=[Bad(Case((1, 5, 4), (1, 2, 6), scalar(1), _number(0.5)), ValueError, "the boxes must be")],
)
