"""A model that is built twice on one startup program, to train and to test, starts as if built once."""

import copy

import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.nn import initializer

pytestmark = pytest.mark.filterwarnings("error", "ignore:.* this call repeats one")


def start():
    static.Executor(mode="reference").run(static.default_startup_program())


def values(variables):
    return [np.array(each.get_value()).item() for each in variables]


def build(adjust, program=None, startup=None):
    """Two parameters, which are 8 and 1 before `adjust` changes them."""
    with static.program_guard(program or static.Program(), startup), oarlock.utils.unique_name.guard():
        pair = [
            oarlock.create_parameter([1], "float32", default_initializer=initializer.Constant(first))
            for first in (8, 1)
        ]
        adjust(*pair)
    return pair


def nothing(w, b):
    pass


def halve(w, b):
    w.set_value(w / 2)


def halve_on_another_line(w, b):
    w.set_value(w / 2)


def halve_twice(w, b):
    for _ in range(2):
        halve(w, b)


def copy_then_halve(w, b):
    b.set_value(w)
    halve(w, b)


def add_to_each_other(w, b):
    b.set_value(b + w)
    w.set_value(b + w)


def initialize_then_halve(w, b):
    initializer.Constant(6)(w)
    halve(w, b)


def fill_then_halve(w, b):
    w.set_value(oarlock.full([1], 6.0))
    halve(w, b)


def set_then_halve(w, b):
    w.set_value(np.float32([6]))
    halve(w, b)


FIRST_VALUES = {
    halve: [4, 1],
    halve_twice: [2, 1],
    copy_then_halve: [4, 8],
    add_to_each_other: [17, 9],
    initialize_then_halve: [3, 1],
    fill_then_halve: [3, 1],
}


@pytest.mark.parametrize("is_one_program", [False, True])
@pytest.mark.parametrize("adjust", [*FIRST_VALUES, set_then_halve])
def test_the_first_values_are_those_of_one_build(adjust, is_one_program):
    program = static.Program() if is_one_program else None
    pairs = [build(adjust, program) for _ in range(3)]
    start()
    assert values(pairs[-1]) == FIRST_VALUES.get(adjust, [3, 1])


@pytest.mark.parametrize("adjust", FIRST_VALUES)
def test_a_build_after_training_leaves_the_weights_alone(adjust):
    pair = build(adjust)
    start()
    for each in pair:
        each.set_value(np.float32([100]))
    assert values(build(adjust)) == [100, 100]
    start()
    assert values(pair) == FIRST_VALUES[adjust]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (halve, halve_on_another_line, [4, 1]),
        (halve, nothing, [4, 1]),
        (nothing, halve, [4, 1]),
        (halve, halve_twice, [2, 1]),
        (initialize_then_halve, halve, [3, 1]),
        (halve, initialize_then_halve, [3, 1]),
        (halve, set_then_halve, [3, 1]),
        (halve, lambda w, b: w.set_value(w / 4), [1, 1]),
    ],
)
def test_builds_that_differ_apply_what_they_share_once(first, second, expected):
    pairs = [build(first), build(second)]
    start()
    assert values(pairs[0]) == expected


def test_both_models_may_be_built_before_either_is_adjusted():
    pairs = [build(nothing), build(nothing)]
    for pair in pairs:
        halve(*pair)
    start()
    assert values(pairs[0]) == [4, 1]


def test_calls_after_the_builds_act_every_time():
    pairs = [build(halve), build(halve)]
    start()
    for pair in pairs * 2:
        halve(*pair)
    assert values(pairs[0]) == [0.25, 1]


def copy_weight(w, b):
    b.set_value(w)


def initialize_with(number):
    return lambda w, b: initializer.Constant(number)(w)


def fill_with(number):
    return lambda w, b: w.set_value(oarlock.to_tensor(np.float32([number])))


@pytest.mark.parametrize("adjusting", [initialize_with, fill_with])
def test_each_experiment_of_a_sweep_gets_its_own_first_value(adjusting):
    for number in (6, 7, 6):
        with static.scope_guard(static.Scope()):
            w, _ = build(adjusting(number))
            start()
            assert values([w]) == [number]


@pytest.mark.parametrize(
    "load", [fill_with(5), initialize_with(5), lambda w, b: w.set_value(np.float32([5]))]
)
def test_a_copy_follows_a_weight_that_only_the_second_build_loads(load):
    build(copy_weight)
    pair = build(nothing)
    load(*pair)
    copy_weight(*pair)
    start()
    assert values(pair) == [5, 5]


def test_a_call_after_the_startup_run_is_no_part_of_a_build():
    _, (w, b) = build(copy_weight), build(nothing)
    start()
    static.global_scope().find_var(w.name).get_tensor().set(np.float32([100]), oarlock.CPUPlace())
    copy_weight(w, b)
    assert values([b]) == [100]


def test_a_skipped_call_that_would_act_at_once_warns():
    build(halve)
    start()
    with pytest.warns(UserWarning, match="keeps its value"):
        pair = build(halve)
    assert values(pair) == [4, 1]
    halve(*pair)
    assert values(pair) == [2, 1]


def test_buffers_and_deep_copies_follow_a_build_that_differs():
    for number in (3, 5):
        with static.program_guard(static.Program()), oarlock.utils.unique_name.guard():
            layer = nn.Linear(1, 1)
            layer.weight.set_value(np.float32([[number]]))
            twin = copy.deepcopy(layer)
            layer.register_buffer("scale", oarlock.to_tensor(np.float32([number])))
    start()
    assert values([layer.weight, twin.weight, layer.scale]) == [5, 5, 5]


def test_a_copy_follows_an_array_that_each_build_sets():
    draws = iter([3, 5])

    def adjust(w, b):
        w.set_value(np.float32([next(draws)]))
        b.set_value(w)

    pairs = [build(adjust), build(adjust)]
    start()
    assert values(pairs[0]) == [5, 5]


def test_random_noise_is_added_once():
    def noisy(count):
        with static.program_guard(static.Program(), static.Program()), static.scope_guard(static.Scope()):
            oarlock.seed(1)
            pairs = [build(lambda w, b: w.set_value(w + oarlock.rand([1]))) for _ in range(count)]
            start()
            return values(pairs[0])

    assert 8 < noisy(1)[0] == noisy(2)[0]


def build_copies(startup=None):
    """A weight of 8, which is halved after a buffer and a deep copy have been made of it."""
    with static.program_guard(static.Program(), startup), oarlock.utils.unique_name.guard():
        layer = nn.Linear(1, 1, initializer.Constant(8))
        twin = copy.deepcopy(layer)
        layer.register_buffer("before", layer.weight * 1)
        layer.weight.set_value(layer.weight / 2)
    return layer.weight, twin.weight, layer.before


def test_buffers_and_deep_copies_keep_the_first_builds_values():
    states = [build_copies(), build_copies()]
    start()
    assert values(states[1]) == [4, 8, 8]


@pytest.mark.parametrize("has_own_startup", [False, True])
def test_a_build_after_training_leaves_a_deep_copy_alone(has_own_startup):
    _, twin, _ = build_copies()
    start()
    twin.set_value(np.float32([[100]]))
    assert values(build_copies(static.Program() if has_own_startup else None)) == [4, 100, 8]


def test_initializers_are_compared_by_what_they_compute():
    """These two have one class and no attributes, and take their values from outside."""
    numbers = iter([6.0, 7.0])

    class Next(initializer.Initializer):
        def values(self, shape, dtype):
            return oarlock.full(shape, next(numbers), dtype)

    for _ in range(2):
        w, _ = build(lambda w, b: Next()(w))
    start()
    assert values([w]) == [7]
