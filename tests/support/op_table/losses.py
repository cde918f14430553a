"""Softmax, the loss and the metric."""

import numpy as np

import oarlock
from oarlock.nn import functional
from support.op_table.reductions import NO_SUCH_AXIS
from support.op_table.rows import FLOATS, Bad, Case, always, integers, row, special_rows


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis=axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def cross_entropy(logits, label, reduction="mean", ignore_index=-100, axis=-1, soft_label=False):
    logarithms = log_softmax(logits, axis)
    if soft_label:
        losses = -(label * logarithms).sum(axis=axis, keepdims=True)
        counted = np.ones_like(losses)
    else:
        column = label if label.ndim == logits.ndim else np.expand_dims(label, axis)
        counted = column != ignore_index
        picked = np.take_along_axis(logarithms, np.where(counted, column, 0), axis)
        losses = np.where(counted, -picked, 0).reshape(label.shape)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]


def accuracy(scores, label, k=1):
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return (best == label).any(axis=1).mean()


def labels(classes, *shape, dtype="int64"):
    return np.random.default_rng(classes).integers(0, classes, shape).astype(dtype)


def large_logits(dtype):
    return [*special_rows(dtype), Case(np.array([[1024, 1000, -1024], [-9984, -9984, -9984]]).astype(dtype))]


SOFTMAX = [
    Case((3, 67)),
    Case((5, 17), axis=0),
    Case((4, 4), axis=0),
    Case((2, 3, 5), axis=1),
    Case((10,)),
    Case((3, 1)),
    Case((0, 3)),
    Case((3, 0)),
    Case((301, 515)),
]
for _name, _reference in {
    "softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis)),
    "log_softmax": log_softmax,
}.items():
    row(
        _name,
        getattr(functional, _name),
        _reference,
        SOFTMAX,
        dtypes=FLOATS,
        specials=large_logits,
        signed_zeros=False,
        order=2,
        bad=[NO_SUCH_AXIS, Bad(Case((3,)), TypeError, "cast it first", "int64")],
    )
row(
    "cross_entropy",
    functional.cross_entropy,
    cross_entropy,
    [
        Case((7, 10), labels(10, 7, 1)),
        Case((3, 67), labels(67, 3, dtype="int32"), reduction="none"),
        Case((4, 4), labels(4, 4, 1), reduction="none"),
        Case((5, 3), integers(0, 1, 2, 1, 0), ignore_index=1),
        Case((2, 3, 5), labels(5, 2, 3), reduction="sum"),
        Case((2, 3, 5), labels(3, 2, 1, 5), axis=1),
        Case((4, 5), np.eye(4, 5, dtype=np.float32) * 0.375 + 0.125, soft_label=True),
        Case((0, 3), labels(3, 0), reduction="sum"),
    ],
    dtypes=FLOATS,
    specials=lambda dtype: [
        Case(
            np.array([[0, -np.inf, 1], [1024, 0, -1024], [0, 1, -np.inf]]).astype(dtype),
            integers(0, 2, 2),
            reduction="none",
        )
    ],
    order=2,
    bad=[
        Bad(Case((2, 3), integers(0, 3)), IndexError, "label 3 is out of range: there are 3 classes"),
        Bad(Case((2, 3), integers(-1, 0)), IndexError, "label -1 is out of range"),
        Bad(Case((2, 3), integers(0, 1, 2)), ValueError, "one label for each row"),
        Bad(Case((2, 3), integers(0, 1), reduction="median"), ValueError, "reduction"),
    ],
)
row(
    "mse_loss",
    functional.mse_loss,
    lambda x, y, reduction="mean": getattr(np, reduction)((x - y) ** 2),
    [Case((5, 17), (5, 17)), Case((4, 1), (4, 1), reduction="sum")],
    dtypes=FLOATS,
)
row(
    "accuracy",
    oarlock.static.accuracy,
    accuracy,
    [
        Case((67, 5), labels(5, 67, 1)),
        Case((33, 17), labels(17, 33, 1, dtype="int32"), k=5),
        Case(np.zeros((3, 4), np.float32), integers(0, 1, 3)[:, None], k=2),
    ],
    dtypes=FLOATS,
    result=always("float32"),
    order=0,
    bad=[
        Bad(Case((2, 3), labels(3, 2, 1), k=4), ValueError, "k must be from 1 to the number of classes"),
        Bad(Case((2, 3), integers(0, 3)[:, None]), IndexError, "label 3 is out of range"),
    ],
)
