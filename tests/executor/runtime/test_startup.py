"""A startup program's first run keeps the state that was set before it."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock
from oarlock import nn, static
from oarlock.nn.initializer import Constant
from oarlock.utils import unique_name
from support.small_programs import start

WEIGHT = np.float32([[1, 2], [3, 4]])


def linear():
    return nn.Linear(2, 2, weight_attr=Constant(9.0), bias_attr=Constant(7.0))


SETTERS = {
    "set_state_dict": lambda layer: layer.set_state_dict({"weight": WEIGHT}),
    "set_value": lambda layer: layer.weight.set_value(WEIGHT),
    "the scope": lambda layer: static.global_scope().var(layer.weight.name).get_tensor().set(WEIGHT),
    "set_program_state": lambda layer: static.set_program_state(
        static.default_main_program(), {layer.weight.name: WEIGHT}
    ),
}


@pytest.mark.filterwarnings("ignore:.*(missing|no value)")
@pytest.mark.parametrize("setter", SETTERS.values(), ids=SETTERS)
def test_only_the_first_run_keeps_what_was_set(executor, setter):
    setter(layer := linear())
    start(executor)
    assert_array_equal(layer.weight.get_value(), WEIGHT)
    assert_array_equal(layer.bias.get_value(), [7, 7])
    setter(layer)
    start(executor)
    assert_array_equal(layer.weight.get_value(), np.full((2, 2), 9))


def test_each_scope_and_each_layer_has_a_first_run_of_its_own(executor):
    first = linear()
    start(executor)
    second = linear()
    with static.scope_guard(other := static.Scope()):
        first.weight.set_value(WEIGHT)
        start(executor)
    second.weight.set_value(WEIGHT)
    start(executor)
    assert_array_equal(first.weight.get_value(other), WEIGHT)
    assert_array_equal(second.weight.get_value(), WEIGHT)


def test_a_value_for_an_earlier_layer_of_the_same_name_is_replaced(executor):
    with static.program_guard(static.Program(), static.Program()), unique_name.guard():
        linear().weight.set_value(WEIGHT)
    layer = linear()
    start(executor)
    assert_array_equal(layer.weight.get_value(), np.full((2, 2), 9))


def test_a_copy_of_a_layer_starts_from_what_was_set(executor):
    twin = copy.deepcopy(layer := linear())
    layer.weight.set_value(WEIGHT)
    twin.bias.set_value(WEIGHT[0])
    start(executor)
    assert_array_equal(twin.weight.get_value(), WEIGHT)
    assert_array_equal(twin.bias.get_value(), WEIGHT[0])


def test_a_copy_keeps_what_the_original_was_set_to(executor):
    (layer := linear()).weight.set_value(WEIGHT)
    twin = copy.deepcopy(layer)
    layer.weight.set_value(WEIGHT * 0)
    start(executor)
    assert_array_equal(twin.weight.get_value(), WEIGHT)


def test_a_value_that_does_not_fit_is_not_replaced_silently(executor):
    static.global_scope().var(linear().weight.name).get_tensor().set(np.eye(2))
    with pytest.raises(ValueError, match=r"was set to float64\[2, 2\], but the program needs float32"):
        start(executor)


def test_a_checkpoint_that_is_loaded_first_resumes_with_the_same_bits(executor, tmp_path):
    loss = nn.functional.dropout(nn.Linear(2, 64)(oarlock.assign(WEIGHT))).square().mean()
    oarlock.optimizer.Adam(0.1).minimize(loss)
    start(executor)
    executor.run()
    static.save(main := static.default_main_program(), tmp_path / "run")
    expected = [executor.run(fetch_list=[loss]) for _ in range(3)]
    with static.scope_guard(static.Scope()):
        static.load(main, tmp_path / "run")
        start(executor)
        assert [executor.run(fetch_list=[loss]) for _ in range(3)] == expected
