"""Inputs and axes that are given loosely, as in scripts for Paddle, where only one thing can be meant."""

import numpy as np
import pytest

import oarlock
from oarlock import static


@pytest.mark.parametrize(
    ("declared", "fed", "expected"),
    [([None, 1], (3,), (3, 1)), ([None], (3, 1), (3,)), ([None, 2, 1], (3, 2), (3, 2, 1)), ([1], (), (1,))],
)
def test_a_feed_may_differ_by_a_last_axis_of_size_1(executor, declared, fed, expected):
    x, values = static.data("x", declared), np.arange(1, 1 + np.prod(fed), dtype="float32").reshape(fed)
    doubled = x * 2
    for given in (values, values.tolist(), values.reshape(expected), values):
        (result,) = executor.run(feed={"x": given}, fetch_list=[doubled])
        np.testing.assert_array_equal(result, values.reshape(expected) * np.float32(2), strict=True)


@pytest.mark.parametrize(
    ("declared", "fed"), [([None, None], (3,)), ([1, None], (3,)), ([None], (1, 3)), ([2, 1], (3,))]
)
def test_other_differences_are_errors_that_show_the_shape_as_fed(executor, declared, fed):
    x = static.data("x", declared)
    with pytest.raises(ValueError, match=rf"feed 'x' has shape \{list(fed)}"):
        executor.run(feed={"x": np.zeros(fed, "float32")}, fetch_list=[x * 2])


def test_sequences_may_lack_the_axis_too(executor):
    x = static.data("x", [None, 1], lod_level=1)
    rows = oarlock.LoDTensor()
    rows.set(np.float32([1, 2, 4]), oarlock.CPUPlace())
    rows.set_recursive_sequence_lengths([[2, 1]])
    (sums,) = executor.run(feed={"x": rows}, fetch_list=[static.nn.sequence_pool(x, "sum")])
    assert sums.tolist() == [[3], [4]]
    assert rows.shape() == [3]


def test_a_loaded_model_takes_only_the_rank_that_its_file_declares(executor, tmp_path):
    x = static.data("x", [None, 1])
    static.save_inference_model(tmp_path / "model", [x], [x * 2], executor)
    program, _, fetches = static.load_inference_model(tmp_path / "model", executor)
    with pytest.raises(ValueError, match="feed 'x' has shape"):
        executor.run(program, {"x": np.zeros(3, "float32")}, fetches)


def test_an_input_may_be_declared_again_if_nothing_differs():
    x = static.data("x", [None, 2])
    assert static.data("x", [-1, 2], "float32") is x
    for other in (([None, 3],), ([None, 2], "int64"), ([None, 2], "float32", 1)):
        with pytest.raises(ValueError, match="already has a variable"):
            static.data("x", *other)


def test_an_axis_may_be_a_constant_tensor():
    values, x = np.arange(24, dtype="float32").reshape(2, 3, 4), static.data("x", [2, 3, 4])
    one, both = oarlock.full([1], 2, "int32") - 1, oarlock.to_tensor([0, 2])
    fetches = [x.sum(one), x.max(both), x.mean([one, 2]), x.argmax(one), x.unsqueeze(one)]
    expected = [values.sum(1), values.max((0, 2)), values.mean((1, 2)), values.argmax(1), values[:, None]]
    results = static.Executor(oarlock.CPUPlace(), mode="reference").run(
        feed={"x": values}, fetch_list=fetches
    )
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_an_axis_that_is_fed_drawn_or_a_float_is_refused():
    x = static.data("x", [2, 3])
    for axis in (static.data("axis", [1], "int64"), oarlock.randint(0, 2), oarlock.to_tensor(1.0)):
        with pytest.raises(TypeError, match="or a tensor of constant integers"):
            x.sum(axis)
