"""Embeddings. Ops that read a LoD or SelectedRows are in test_lod.py and test_selected_rows.py."""

import numpy as np

import oarlock
from support.op_table.rows import FLOATS, Bad, Case, KnownCase, integers, row, scalar


def look_up(weight, ids, **options):
    return oarlock.nn.functional.embedding(ids, weight, **options)


def rows_of(weight, ids, padding_idx=None, sparse=False):
    is_padding = np.zeros(ids.shape, bool) if padding_idx is None else ids == padding_idx % len(weight)
    return np.where(is_padding[..., None], 0, weight[ids])


row(
    "embedding",
    look_up,
    rows_of,
    [
        Case((5, 17), integers(4, 0, 0, 2)),
        KnownCase((4, 3), integers([1, 3, 3], [0, 1, 2], dtype="int32"), padding_idx=-1),
        KnownCase((4, 3), integers([0], [2], dtype="uint8"), padding_idx=0),
        Case((5, 3), scalar(3)),
        Case((5, 3), integers()),
        Case((1, 1), integers(0, 0)),
    ],
    dtypes=FLOATS,
    exact=True,
    order=2,
    bad=[
        Bad(Case((5, 3), integers(0, 5)), IndexError, "id 5 is out of range: the embedding has 5 rows"),
        Bad(Case((5, 3), integers(-1)), IndexError, "id -1 is out of range"),
        Bad(KnownCase((5, 3), integers(-1), padding_idx=-1), IndexError, "id -1 is out of range"),
        Bad(KnownCase((5, 3), integers(0), padding_idx=5), ValueError, r"padding_idx must be in \[-5, 5\)"),
        Bad(Case((5, 3), (2,)), TypeError, "the ids must be"),
        Bad(Case((5,), integers(0)), ValueError, "must be a matrix"),
    ],
)
row(
    "sparse_embedding",
    lambda weight, ids, **options: look_up(weight, ids, sparse=True, **options),
    rows_of,
    [
        KnownCase((5, 17), integers(4, 0, 0, 2)),
        KnownCase((4, 3), integers([1, 3, 3], [0, 1, 2], dtype="int32"), padding_idx=3),
        KnownCase((5, 3), scalar(3)),
        KnownCase((5, 3), integers()),
    ],
    dtypes=FLOATS[:1],
    exact=True,
)
