"""What models written for Paddle do while they are built, beyond appending ops."""

import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.nn import functional, initializer


def run(*fetches, **feed):
    return static.Executor(mode="reference").run(feed=feed, fetch_list=list(fetches))


def start():
    static.Executor(mode="reference").run(static.default_startup_program())


def value(variable):
    return np.array(variable.get_value())


def test_an_in_place_spelling_is_the_plain_function_and_warns():
    x = static.data("x", [2])
    with pytest.warns(UserWarning, match="leaves its argument as it was") as caught:
        results = x.unsqueeze_(0), oarlock.abs_(x), functional.relu_(x)
    assert [each.filename for each in caught] == [__file__] * 3
    fetched = run(x, *results, x=np.array([-1, 2], "float32"))
    assert [each.tolist() for each in fetched] == [[-1, 2], [[-1, 2]], [1, 2], [0, 2]]
    assert not any(hasattr(owner, name) for owner in (x, oarlock) for name in ("bernoulli_", "sum_"))


def test_a_constant_can_be_read_while_building():
    rates = oarlock.linspace(0, 1, 5)
    assert [each.item() for each in rates] == rates.tolist() == [0, 0.25, 0.5, 0.75, 1]
    assert (float(rates[1] * 2), int(rates.sum()), bool(rates[0] > 0)) == (0.5, 2, False)
    rates[0] = 7
    assert rates.numpy()[0] == 7


@pytest.mark.parametrize(
    "make",
    [
        lambda: static.data("x", [1]),
        lambda: oarlock.rand([1]),
        lambda: oarlock.create_parameter([1], "float32"),
        lambda: static.Print(oarlock.ones([1])),
    ],
)
def test_what_may_differ_between_runs_cannot_be_read(make):
    variable = make()
    for each in (variable, variable + 1):
        with pytest.raises(TypeError, match="has no value while"):
            float(each)


def test_a_loop_counter_is_no_constant():
    counter = oarlock.zeros([1])
    with pytest.raises(TypeError, match="has no value while"):
        static.nn.while_loop(lambda i: i < 3, lambda i: [i + float(counter) + 1], [counter])


def test_initializers_and_set_value_apply_in_order_at_startup_only():
    layer = nn.Linear(2, 2)
    initializer.Constant(3)(layer.weight)
    layer.weight.set_value(layer.weight * 2)
    layer.bias.set_value(layer.weight[0] + oarlock.arange(2, dtype="float32"))
    y = layer(static.data("x", [1, 2]))
    for _ in range(2):
        start()
        for _ in range(2):
            assert run(y, x=np.ones((1, 2), "float32"))[0].tolist() == [[18, 19]]


def test_set_value_of_a_variable_acts_at_once_on_state_that_has_its_value():
    given, started = (oarlock.create_parameter([1], "float32", is_bias=True) for _ in range(2))
    given.set_value(np.array([2], "float32"))
    given.set_value(given * 3)
    start()
    started.set_value(given + 1)
    assert (value(given), value(started)) == (6, 7)


def parameters(*values):
    return [
        oarlock.create_parameter([1], "float32", default_initializer=initializer.Constant(v)) for v in values
    ]


def test_index_put_writes_its_argument_as_paddles_does():
    x = static.data("x", [2]) * 1
    before = x + 0
    x.index_put_((oarlock.to_tensor([1]),), oarlock.full([1], 9.0))
    assert [each.tolist() for each in run(before, x + 0, x=np.ones(2, "float32"))] == [[1, 1], [1, 9]]


@pytest.mark.parametrize("is_started", [False, True])
def test_set_value_refuses_what_was_computed_from_an_earlier_value(is_started):
    first, second = parameters(1, 2)
    if is_started:
        start()
    copy = first.clone()
    first.set_value(second)
    with pytest.raises(ValueError, match="before that was given another value"):
        second.set_value(copy)


def test_set_value_reads_given_state_as_it_is_at_the_call():
    source, target, unstarted = parameters(1, 2, 3)
    source.set_value(np.array([5], "float32"))
    target.set_value(source * 2)
    source.set_value(source * 3)
    with pytest.raises(ValueError, match="has none yet"):
        source.set_value(unstarted)
    start()
    assert (value(source), value(target)) == (15, 10)


def test_first_values_from_one_random_tensor_agree():
    (first, second), drawn = parameters(1, 2), oarlock.rand([1])
    first.set_value(drawn)
    second.set_value(-drawn)
    start()
    assert value(first) == -value(second)


def test_an_initializer_warns_if_the_parameter_keeps_its_value():
    given, started = parameters(1, 2)
    given.set_value(np.array([5], "float32"))
    with pytest.warns(UserWarning, match="keeps it"):
        initializer.Constant(3)(given)
    start()
    with pytest.warns(UserWarning, match="keeps it"):
        initializer.Constant(3)(started)
    assert (value(given), value(started)) == (5, 2)


def test_first_values_that_could_not_take_effect_are_refused():
    weight, x = oarlock.create_parameter([1], "float32"), static.data("x", [1])
    with pytest.raises(ValueError, match="cannot depend on 'x'"):
        weight.set_value(x * 2)
    with pytest.raises(ValueError, match="shape"):
        weight.set_value(oarlock.ones([2]))
    with pytest.raises(ValueError, match="does not initialize x"):
        initializer.Constant(1)(x)


def test_a_layer_follows_changes_to_its_settings_and_members():
    convolution = nn.Conv2D(1, 2, 3, bias_attr=False)
    assert (convolution._kernel_size, convolution._stride, convolution._bias_attr) == ([3, 3], [1, 1], False)
    model = nn.Sequential(convolution, nn.AdaptiveAvgPool2D(1), nn.Flatten())
    convolution._stride = [2, 2]
    model._sub_layers["1"] = nn.Identity()
    assert model(static.data("x", [1, 1, 7, 7])).shape == [1, 18]
    del model._sub_layers["0"]
    assert (list(model._sub_layers), model.parameters()) == (["1", "2"], [])


def test_moving_to_a_device_changes_nothing_and_to_another_dtype_is_refused():
    layer = nn.Linear(1, 1)
    assert layer.to("gpu", "float32") is layer and layer.weight.cuda().cpu() is layer.weight
    with pytest.raises(NotImplementedError, match="'weight' from float32 to float64"):
        layer.to(dtype="float64")


def test_a_gpu_that_was_never_used_holds_no_memory():
    cuda = oarlock.device.cuda
    figures = cuda.memory_allocated, cuda.memory_reserved, cuda.max_memory_allocated, cuda.max_memory_reserved
    assert [figure(99) for figure in figures] == [0] * 4


def test_fold_adds_each_column_to_its_window(executor):
    columns = np.random.default_rng(0).normal(size=(2, 3 * 4, 3 * 3)).astype("float32")
    padded = np.zeros((2, 3, 6, 5), "float32")
    for i, j in np.ndindex(2, 2):
        padded[:, :, i : i + 5 : 2, 2 * j : 2 * j + 3] += columns.reshape(2, 3, 2, 2, 3, 3)[:, :, i, j]
    x = static.data("x", [None, 12, 9])
    images = functional.fold(x, [4, 5], 2, strides=[2, 1], paddings=[1, 0], dilations=[1, 2])
    (result,) = executor.run(feed={"x": columns}, fetch_list=[images])
    np.testing.assert_allclose(result, padded[:, :, 1:5], atol=1e-6)
    with pytest.raises(ValueError, match="a column for each window"):
        functional.fold(x, [9, 9], 2)
