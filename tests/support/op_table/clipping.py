"""Activations that are flat beyond a bound."""

import numpy as np

from oarlock.nn import functional
from support.op_table.rows import FLOATS, Case, each_special, row

row(
    "hardtanh",
    lambda x: functional.hardtanh(x, -1, 1.5),
    lambda x: np.clip(x, -1, 1.5),
    [Case((67,))],
    dtypes=FLOATS[:3],
    specials=each_special,
    exact=True,
)
row(
    "hardswish",
    functional.hardswish,
    lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    [Case((67,))],
    dtypes=FLOATS[:3],
    domain=(-5, 5),
    specials=each_special,
    order=2,
)
