"""Reading and writing where indices say."""

import numpy as np

import oarlock
from oarlock.graph.indexing import setitem
from support.op_table.rows import Bad, Case, integers, only, row, special_pairs

COLUMNS = integers([3, -1, 0], [1, 1, 1])
OUT_OF_RANGE = "index 4 is out of range for an axis of size 4"


def put(x, index, updates, reduces):
    return [oarlock.put_along_axis(x, index, updates, 1, reduce) for reduce in reduces]


def put_in_turn(x, index, updates, reduces):
    combine = {
        "assign": lambda old, new: new,
        "add": np.add,
        "mul": np.multiply,
        "amax": np.maximum,
        "amin": np.minimum,
    }
    results = [x.copy() for _ in reduces]
    for result, reduce in zip(results, reduces, strict=True):
        for (line, column), target in np.ndenumerate(index):
            result[line, target] = combine[reduce](result[line, target], updates[line, column])
    return results


def special_updates(dtype):
    old, new = (each[:, None] for each in special_pairs(dtype)[0].inputs)
    return [Case(old, np.zeros(old.shape, "int64"), new, reduces=["amax", "amin"])]


row(
    "put_along_axis",
    put,
    put_in_turn,
    [Case((2, 4), COLUMNS, (2, 3), reduces=["assign", "add", "mul", "amax"])],
    dtypes=("float32", "int64"),
    order=2,
    specials=only(["float32"], special_updates),
    signed_zeros=False,
    bad=[Bad(Case((2, 4), COLUMNS + 1, (2, 3), reduces=["assign"]), IndexError, OUT_OF_RANGE)],
)


def written(x, rows, columns, values):
    result = x.copy()
    result[1, ::-1, rows, columns] = values
    return result


row(
    "setitem",
    lambda x, rows, columns, values: setitem(x, (1, slice(None, None, -1), rows, columns), values),
    written,
    [Case((2, 2, 2, 4), integers(0, -1, 0), integers(3, 1, -1), (3, 2))],
    dtypes=("float32", "bool"),
    exact=True,
    bad=[Bad(Case((2, 2, 2, 4), integers(0, 0, 0), integers(3, 4, 1), (3, 2)), IndexError, OUT_OF_RANGE)],
)
