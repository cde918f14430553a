"""Attention as one op, which only the planner appends."""

import numpy as np

from oarlock.graph.builder import apply
from support.op_table.rows import FLOATS, Bad, Case, row


def attention(query, key, value, mask=None, visible=True, scale=1.0, fill=-np.inf, zeroes_nan=False):
    scores = np.where(visible, query @ key.mT * scale + (0 if mask is None else mask), fill)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights = weights / weights.sum(-1, keepdims=True)
    return (np.nan_to_num(weights) if zeroes_nan else weights) @ value


def hidden_keys(dtype):
    """One query sees some keys, one none, and one meets a NaN."""
    mask = np.array([[0, -np.inf, 0], [-np.inf] * 3, [0, np.nan, 0]], dtype)
    return [Case((2, 3, 4), (2, 3, 4), (2, 3, 5), mask, scale=0.5, zeroes_nan=each) for each in (False, True)]


row(
    "attention",
    lambda *inputs, scale=1.0, **rule: apply("attention", *inputs, scale=scale, **rule),
    attention,
    [
        Case((2, 3, 4), (2, 5, 4), (2, 5, 3), (2, 1, 5), scale=0.5),
        Case((3, 4), (19, 4), (19, 2)),
        Case((2, 1, 3, 2), (2, 4, 2), (4, 3), (3, 1, 1, 3, 4), scale=-2.0),
        Case((3, 4), (0, 4), (0, 2)),
        Case((3, 4), (5, 4), (5, 2), (5,), np.tri(3, 5, dtype=bool), zeroes_nan=True),
        Case((2, 3, 4), (2, 5, 4), (2, 5, 3), (2, 1, 5), np.tri(3, 5, dtype=bool)),
        Case((3, 4), (5, 4), (5, 3), (5,), np.stack([np.tri(3, 5, k, bool) for k in (-1, 1)]), fill=0.5),
    ],
    dtypes=FLOATS[:3],
    domain=(-1, 1),
    specials=lambda dtype: hidden_keys(dtype) if dtype == "float32" else [],
    bad=[
        Bad(Case((3, 4), (5, 2), (5, 2)), ValueError, "4 columns, but the second has 2 rows"),
        Bad(Case((3, 4), (5, 4), (5, 2), (5,), (5,)), TypeError, "visible keys"),
        Bad(Case((4,), (5, 4), (5, 2)), ValueError, "length, size"),
        Bad(Case((1, 4), (5, 4), (5, 2), (3, 5), mask_rule="it must fit"), ValueError, "it must fit, but"),
    ],
)
