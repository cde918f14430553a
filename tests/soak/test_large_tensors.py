"""Tensors of more than 2^31 elements: untouched pages of zeros, with marks beyond the 32-bit limits."""

import numpy as np
import pytest

import oarlock
from oarlock import static

ROWS, COLUMNS = 65_539, 32_771
MARKS = {(0, 0): 1, (40_000, 3): 2, (65_531, 32_770): 3, (ROWS - 1, 5): 4, (ROWS - 1, COLUMNS - 1): 5}
assert 65_531 * COLUMNS > 2**31


def marked(dtype):
    values = np.zeros((ROWS, COLUMNS), dtype)
    for position, mark in MARKS.items():
        values[position] = mark
    return values


def marks_of(array):
    return {tuple(map(int, at)): array[at].item() for at in zip(*np.nonzero(array), strict=True)}


def totals(axis):
    """The marks of a sum along the other axis."""
    return {(at[axis],): sum(mark for each, mark in MARKS.items() if each[axis] == at[axis]) for at in MARKS}


@pytest.fixture(params=[(ROWS, COLUMNS), (None, None)], ids=["known sizes", "unknown sizes"])
def run(request):
    def results(build, dtype="uint8"):
        fetches = build(static.data("x", request.param, dtype))
        return static.Executor("cpu").run(feed={"x": marked(dtype)}, fetch_list=fetches)

    return results


def test_elementwise(run):
    (result,) = run(lambda x: x * x)
    assert marks_of(result) == {at: mark**2 for at, mark in MARKS.items()}


def test_reductions(run):
    total, by_row, by_column, position = run(lambda x: [x.sum(), x.sum(1), x.sum(0), x.argmax()])
    assert (total, position) == (15, ROWS * COLUMNS - 1)
    assert (marks_of(by_row), marks_of(by_column)) == (totals(0), totals(1))


def test_gathers_and_slices(run):
    flat = np.array([row * COLUMNS + column for row, column in MARKS])
    elements, rows, corner, tail = run(
        lambda x: [
            oarlock.gather(x.reshape([-1]), oarlock.assign(flat)),
            oarlock.gather(x, oarlock.assign(np.array([ROWS - 1, 65_531]))),
            x[65_530:, ::-1],
            x.reshape([-1])[-2:],
        ]
    )
    assert (elements.tolist(), tail.tolist()) == ([1, 2, 3, 4, 5], [0, 5])
    assert marks_of(rows) == {(0, 5): 4, (0, COLUMNS - 1): 5, (1, COLUMNS - 1): 3}
    assert marks_of(corner) == {(1, 0): 3, (8, 0): 5, (8, COLUMNS - 6): 4}


def test_a_transpose(run):
    (result,) = run(lambda x: x.T)
    assert marks_of(result) == {at[::-1]: mark for at, mark in MARKS.items()}


def test_matmuls(run):
    by_row, by_column = run(
        lambda x: [x @ oarlock.ones([COLUMNS, 2]), oarlock.ones([2, ROWS]) @ x], "float32"
    )
    assert (marks_of(by_row[:, 1]), marks_of(by_column[1])) == (totals(0), totals(1))
