"""Attention and its gradient as single ops, which only the planner appends."""

import numpy as np

from oarlock.graph.builder import append_op, apply
from support.op_table.rows import FLOATS, Bad, Case, row


def attention(query, key, value, mask=None, visible=True, **options):
    return attention_weights(query, key, mask, visible, **options) @ value


def _with_causal(visible, query, key, is_causal):
    return visible & np.tri(query.shape[-2], key.shape[-2], dtype=bool) if is_causal else visible


def attention_weights(query, key, mask, visible, scale=1.0, fill=-np.inf, is_causal=False, zeroes_nan=False):
    visible = _with_causal(visible, query, key, is_causal)
    scores = np.where(visible, query @ key.mT * scale + (0 if mask is None else mask), fill)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights = weights / weights.sum(-1, keepdims=True)
    return np.nan_to_num(weights) if zeroes_nan else weights


def attention_grad(grad, query, key, value, mask=None, visible=True, zeroes_nan=False, **options):
    """Only the batch axes may broadcast."""
    weights, of_weights = attention_weights(query, key, mask, visible, **options), grad @ value.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
    visible = _with_causal(visible, query, key, options.get("is_causal"))
    of_dots = np.where(visible, of_scores, 0) * options.get("scale", 1)
    used = np.nan_to_num(weights) if zeroes_nan else weights
    results = []
    for whole, like in ((of_dots @ key, query), (of_dots.mT @ query, key), (used.mT @ grad, value)):
        summed = whole.sum(tuple(range(whole.ndim - like.ndim)))
        results.append(summed.sum(tuple(np.flatnonzero(np.array(like.shape) == 1)), keepdims=True))
    return results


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
        Case((2, 3, 4), (2, 5, 4), (2, 5, 3), is_causal=True),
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
row(
    "attention_grad",
    lambda *inputs, scale=1.0, **rest: list(
        append_op("attention_grad", inputs, {"scale": scale, **rest}).outputs
    ),
    attention_grad,
    [
        Case((2, 3, 3), (2, 3, 4), (2, 5, 4), (2, 5, 3), (2, 1, 5), scale=0.5),
        Case((2, 3, 3, 2), (2, 3, 3, 4), (2, 1, 5, 4), (5, 2), is_causal=True),
        Case((3, 3), (3, 4), (5, 4), (5, 3), (5,), np.tri(3, 5, dtype=bool), fill=0.5),
        Case((3, 2), (3, 4), (0, 4), (0, 2)),
    ],
    dtypes=FLOATS[:3],
    domain=(-1, 1),
    order=0,
    bad=[Bad(Case((3, 3), (3, 4), (5, 4), (5, 2)), ValueError, "the gradient must have shape")],
)
