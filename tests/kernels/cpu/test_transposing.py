"""Loop nests that transpose go tile by tile. NumPy gives the expected bits, and guard pages the bounds."""

import contextlib
import os

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.cpu.codegen import nest_form
from oarlock.nn import functional
from support.guarded_memory import SHAPES, guard_pages, vectors_like

# Around the edges of a block of registers, of a vector, of a task's rows and of a tile.
SIZES = [(1, 1), (0, 9), (3, 40), (40, 3), (7, 8), (8, 8), (9, 21), (33, 127), (128, 129), (263, 131)]


@pytest.fixture(params=SHAPES)
def check(request, thread_setting, monkeypatch):
    """Compares `build` with `expect` on arrays of each of the shapes. Returns the tilings that it used."""
    oarlock.set_num_threads(3)
    form_of, tiled = nest_form.form_of, []

    def recording(nest, *arguments, **options):
        if (form := form_of(nest, *arguments, **options)).tiling:
            tiled.append(form.tiling)
        return form

    def run(build, expect, shapes, dtype="float32"):
        tiled.clear()
        declared = shapes[0] if len(shapes) == 1 else [None] * len(shapes[0])
        with static.program_guard(program := static.Program(), static.Program()):
            results = build(static.data("x", declared, dtype))
        executor = static.Executor("cpu")
        for shape in shapes:
            x = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 120, shape).astype(dtype)
            for value, expected in zip(executor.run(program, {"x": x}, results), expect(x), strict=True):
                np.testing.assert_array_equal(value, expected, strict=True)
        return tiled

    monkeypatch.setattr(nest_form, "form_of", recording)
    with vectors_like(request.param), guard_pages() if os.name == "posix" else contextlib.nullcontext():
        yield run


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64"])
@pytest.mark.arm(cases=2)
def test_a_matrix_of_open_sizes(check, dtype):
    assert check(lambda x: [x.T], lambda x: [x.T], SIZES, dtype)


@pytest.mark.parametrize("shape", [(8, 8), (21, 1031), (1031, 21), (256, 256)])
def test_a_matrix_of_known_sizes(check, shape):
    assert check(lambda x: [x.T], lambda x: [x.T], [shape])


@pytest.mark.parametrize("shape", [(3, 100), (100, 3)])
def test_an_axis_that_fills_no_block_has_no_tiles(check, shape):
    assert not check(lambda x: [x.T], lambda x: [x.T], [shape])


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 3, 1, 2), (3, 2, 1, 0), (1, 3, 0, 2)])
def test_any_axis_can_be_the_adjacent_one(check, order):
    shapes = [(3, 21, 13, 37), (9, 10, 11, 135), (2, 3, 1, 5)]
    assert check(lambda x: [x.transpose(order)], lambda x: [x.transpose(order)], shapes)


def test_with_arithmetic_broadcasts_and_several_tiles(check):
    def formula(x):
        return [x.T * 3 + x[::-1].T - x[:, :1] + x]

    assert check(formula, formula, [(139, 139)])


def test_into_the_middle_of_a_padded_tensor(check):
    assert check(
        lambda x: [functional.pad(x.transpose([0, 3, 1, 2]), [1, 2, 3, 0])],
        lambda x: [np.pad(x.transpose(0, 3, 1, 2), [(0, 0), (0, 0), (3, 0), (1, 2)])],
        [(2, 9, 35, 19)],
    )


def test_results_of_several_dtypes(check):
    def formula(x):
        doubled = x * 2
        return [doubled, doubled.T + 1, (doubled > 100).T]

    assert check(formula, formula, SIZES)


def test_more_transposed_operands_than_have_tiles(check):
    def formula(x):
        return [sum(x[each : each + 130].T for each in range(11))]

    (tiling,) = check(formula, formula, [(140, 133)], "float64")
    assert 1 < len(tiling.accesses) < 11


def test_a_square_of_state_is_updated_with_its_own_transpose(executor):
    start = np.arange(150 * 150, dtype="float32").reshape(150, 150)
    state = static.create_global_var([150, 150], 0.0, "float32", persistable=True)
    oarlock.assign(state.T + state * 2, state)
    executor.run(static.default_startup_program())
    state.set_value(start)
    executor.run()
    np.testing.assert_array_equal(np.array(state.get_value()), start.T + start * 2)
