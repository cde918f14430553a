"""Tensor arrays, against the same scripts on Python lists and NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest

import oarlock
from oarlock import fluid, static
from oarlock.tensor import array_length, array_read, array_write, create_array

X = np.random.default_rng(0).normal(size=(2, 3))


def eager_write(x, i, array=None):
    array = [] if array is None else array
    array += [None] * (np.ravel(i)[0] + 1 - len(array))
    array[np.ravel(i)[0]] = x
    return array


def eager_loop(holds, body, values):
    while holds(*values):
        values = body(*values)
    return values


EAGER = SimpleNamespace(
    new=lambda *elements: list(elements),
    write=eager_write,
    read=lambda array, i: array[np.ravel(i)[0]],
    length=lambda array: np.array([len(array)]),
    loop=eager_loop,
    cond=lambda holds, first, second: first() if holds else second(),
    stack=np.stack,
    concat=np.concatenate,
    sin=np.sin,
)
STATIC = SimpleNamespace(
    new=lambda *elements: create_array("float64", elements),
    write=array_write,
    read=array_read,
    length=array_length,
    loop=static.nn.while_loop,
    cond=static.nn.cond,
    stack=oarlock.stack,
    concat=oarlock.concat,
    sin=oarlock.sin,
)


def without_a_loop(p, x, n):
    array = p.new(x, x * 2, x * 3, x * x, -x)
    p.write(p.sin(p.read(array, n)), n - 1, array)
    p.write(p.read(array, 3) + x, 5, array)
    return p.concat(array, 1)


def filled_backwards(p, x, n):
    array = p.new()

    def body(i, y):
        p.write(y, n - i, array)
        return i + 1, p.sin(y)

    p.loop(lambda i, y: i <= n, body, [0, x])
    return p.stack(array, 1) * p.read(array, n)[:, None]


def recurrence(p, x, n):
    def body(i, array):
        return i + 1, p.write(p.sin(p.read(array, i)) + x * p.read(array, i - 1), i + 1, array)

    return p.stack(p.loop(lambda i, _: i <= n, body, [1, p.new(x, x * x)])[1])


def appended_by_length(p, x, n):
    def body(array):
        return [p.write(p.sin(p.read(array, p.length(array) - 1)), p.length(array), array)]

    return p.concat(p.loop(lambda array: p.length(array) <= n, body, [p.new(x)])[0])


def growing_elements(p, x, n):
    def body(i, array):
        return i + 1, p.write(p.concat([p.sin(p.read(array, i)), x], 1), i + 1, array)

    return p.concat(p.loop(lambda i, _: i < n, body, [0, p.new(x)])[1], 1)


def filtered(p, x, n):
    kept = p.new(x)

    def body(i, y):
        p.cond(i % 2 == 0, lambda: p.write(y, p.length(kept), kept), lambda: p.write(-y, 0, kept))
        return i + 1, p.sin(y)

    p.loop(lambda i, y: i < n, body, [0, x])
    return p.stack(kept)


def nested_loops(p, x, n):
    array = p.new(x)

    def outer(i, y):
        def inner(j, z):
            p.write(z, p.length(array), array)
            return j + 1, p.sin(z)

        return i + 1, p.loop(lambda j, z: j < 2, inner, [0, y])[1] * x

    p.loop(lambda i, y: i < n, outer, [0, x])
    return p.stack(array)


def read_anywhere(p, x, n):
    def body(i, array):
        return i + 1, p.write(p.sin(p.read(array, i // 2)) + p.stack(array).sum(0), i + 1, array)

    return p.stack(p.loop(lambda i, _: i < n, body, [0, p.new(x)])[1])


def chosen_by_a_branch(p, x, n):
    def looped():
        return p.loop(lambda i, _: i < n, lambda i, a: (i + 1, p.write(x * x, i, a)), [0, p.new()])[1]

    array = p.cond(n > 2, looped, lambda: p.new(x, p.sin(x)))
    return p.concat(array) * p.read(array, 1).sum()


def swapped(p, x, n):
    def body(i, first, second):
        return i + 1, second, p.write(p.sin(p.read(second, 0)), p.length(first), first)

    return p.stack(p.loop(lambda i, *_: i < n, body, [0, p.new(x), p.new(-x, x * x)])[1])


SCRIPTS = [
    *(without_a_loop, filled_backwards, recurrence, appended_by_length, growing_elements),
    *(filtered, nested_loops, read_anywhere, chosen_by_a_branch, swapped),
]


def build(script, rows=2):
    x, n = static.data("x", [rows, 3], "float64"), static.data("n", [], "int64")
    x.stop_gradient = False
    result = script(STATIC, x, n)
    return [result, *static.gradients(oarlock.sin(result), x)]


def check(executor, script, fetches, counts):
    for n in counts:
        found, slope = executor.run(feed={"x": X, "n": n}, fetch_list=fetches)
        np.testing.assert_allclose(found, script(EAGER, X, n), strict=True)
        # The derivative by a complex step is exact.
        moved = [np.sin(script(EAGER, X + 1e-20j * each.reshape(2, 3), n)).sum() for each in np.eye(6)]
        np.testing.assert_allclose(slope.ravel(), np.imag(moved) * 1e20, atol=1e-10)


@pytest.mark.parametrize(("script", "rows"), [*((each, 2) for each in SCRIPTS), (filtered, None)])
def test_values_and_gradients(script, rows):
    counts = [4, 1] if script is without_a_loop else [4, 0]
    check(static.Executor(mode="reference"), script, build(script, rows), counts)


def test_compiled_on_every_place(place):
    check(static.Executor(place), recurrence, build(recurrence), [3])


@pytest.mark.parametrize("script", [filled_backwards, recurrence, appended_by_length, filtered, nested_loops])
def test_no_loop_carries_more_than_single_elements(script):
    """The cost would otherwise be quadratic."""
    build(script)
    loops = [op for block in static.default_main_program().blocks for op in block.ops if op.type == "while"]
    assert loops
    assert all(each.shape in ([], [2, 3]) for op in loops for each in op.outputs[: len(op.inputs["Carried"])])


def test_fluids_spellings_with_a_counter_that_is_incremented_in_place():
    layers, x = fluid.layers, static.data("x", [2, 3], "float64")
    i = layers.fill_constant([1], "int64", 0)
    array = layers.array_write(x, i)

    def body(count):
        doubled = layers.array_read(array, i) * 2
        layers.array_write(doubled, layers.increment(i), array)
        return count + 1

    layers.while_loop(lambda count: count < 2, body, [0])
    fetches = [*layers.tensor_array_to_tensor(array), layers.stack(array), layers.array_length(array)]
    joined, sizes, stacked, length = static.Executor(mode="reference").run(feed={"x": X}, fetch_list=fetches)
    np.testing.assert_array_equal(joined, np.hstack([X, X * 2, X * 4]))
    np.testing.assert_array_equal(stacked, [X, X * 2, X * 4])
    assert sizes.tolist() == [3, 3, 3] and length.tolist() == [3]


def test_a_read_of_what_was_not_written_fails_the_run(executor):
    x, n = static.data("x", [2, 3], "float64"), static.data("n", [], "int64")
    element = array_read(array_write(x, 1), n)
    np.testing.assert_array_equal(executor.run(feed={"x": X, "n": 1}, fetch_list=[element])[0], X)
    for position, message in [
        (0, "must have been written"),
        (2, "must have been"),
        (-1, "cannot be negative"),
    ]:
        with pytest.raises((ValueError, IndexError), match=message):
            executor.run(feed={"x": X, "n": position}, fetch_list=[element])


def test_mistakes_that_show_while_building():
    x = static.data("x", [2, 3], "float64")
    array = array_write(x, 1)
    with pytest.raises(IndexError, match="but 2 has not"):
        array_read(array, 2)
    with pytest.raises(IndexError, match="but 0 has not"):
        oarlock.stack(array)
    with pytest.raises(TypeError, match="holds float64"):
        array_write(x.astype("float32"), 0, array)
    with pytest.raises(ValueError, match="have 2 axes"):
        array_write(x[0], 0, array)


def test_a_saved_model_keeps_its_arrays(tmp_path):
    x, n = static.data("x", [None, 3], "float64"), static.data("n", [], "int64")
    executor = static.Executor(mode="reference")
    static.save_inference_model(str(tmp_path / "model"), [x, n], [recurrence(STATIC, x, n)], executor)
    program, _, fetches = static.load_inference_model(str(tmp_path / "model"), executor)
    np.testing.assert_allclose(executor.run(program, {"x": X, "n": 5}, fetches)[0], recurrence(EAGER, X, 5))
