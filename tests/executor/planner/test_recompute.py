"""Recomputed regions train as if their activations were kept, in less memory."""

from collections import Counter

import numpy as np
import pytest

import oarlock
from oarlock import fluid, nn, static
from oarlock.distributed import fleet
from oarlock.distributed.fleet.utils import recompute, recompute_sequential
from support.ranks.cases import fresh, stored, strategy

F = nn.functional
IMAGES = np.random.default_rng(0).normal(size=(6, 4, 4, 4)).astype("float32")


def called(function, x):
    return function(x)


def convolutions(x):
    y = F.dropout(F.relu(nn.BatchNorm2D(4)(nn.Conv2D(4, 4, 3, padding=1)(x))), 0.3)
    return F.max_pool2d(y * oarlock.rand(oarlock.shape(x)) + x, 3, 1, 1)


def control_flow(x):
    rows, _ = nn.SimpleRNN(16, 16)(x.reshape([-1, 4, 16]).tanh())
    return static.nn.cond(rows.sum() > -1e9, lambda: F.dropout(rows * rows), lambda: rows).reshape(
        [-1, 4, 4, 4]
    )


def overwritten(x):
    y = static.nn.fc(x, 4, num_flatten_dims=3)
    z = y.sin()
    y[:, 0] = 1.0
    return z * y


def trained(block, call, executor, decorate=lambda optimizer: optimizer):
    """All state after two steps, and the types of the ops in the plan."""
    with fresh():
        oarlock.seed(3)
        x = static.data("x", [None, 4, 4, 4])
        loss = call(block, call(block, x)).square().mean()
        decorate(oarlock.optimizer.SGD(0.1)).minimize(loss)
        main = static.default_main_program()
        executor.run(static.default_startup_program())
        for batch in (IMAGES, IMAGES[:3]):
            executor.run(main.clone(), {"x": batch})
        plan = static.plan(main, "cpu")
        return stored(main.all_parameters()), Counter(node.type for node in plan.flow.nodes)


@pytest.mark.parametrize(
    ("block", "repeated", "mode"),
    [
        (convolutions, "batch_norm", "compiled"),
        (control_flow, "tanh", "compiled"),
        (overwritten, "sin", "reference"),
    ],
)
def test_a_region_trains_to_the_same_state(block, repeated, executor):
    (expected, ops), (found, more_ops) = (trained(block, call, executor) for call in (called, recompute))
    assert more_ops[repeated] > ops[repeated]
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-6, err_msg=name)


def test_a_region_rounds_as_mixed_precision_does(place):
    def decorate(optimizer):
        return static.amp.decorate(optimizer, level="O2", dtype="bfloat16")

    executor = static.Executor(place)
    (expected, _), (found, ops) = (
        trained(convolutions, call, executor, decorate) for call in (called, recompute)
    )
    assert ops["batch_norm"] == 4
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-6, err_msg=name)


def test_a_side_effect_happens_once(executor):
    calls = []

    def block(x):
        doubled = static.default_main_program().current_block().create_var(shape=[3])
        static.py_func(lambda a: calls.append(1) or a * 2, x.sin(), doubled, lambda a, out, slope: slope * 2)
        return doubled.exp().sin()

    x = static.data("x", [3])
    x.stop_gradient = False
    (slope,) = static.gradients(recompute(block, x, preserve_rng_state=True).sum(), x)
    given = np.float32([0.1, 0.2, 0.3])
    (found,) = executor.run(feed={"x": given}, fetch_list=[slope])
    inner = np.exp(2 * np.sin(given))
    np.testing.assert_allclose(found, np.cos(inner) * inner * 2 * np.cos(given), rtol=1e-4)
    assert calls == [1]


def by_append_backward(optimizer, loss, checkpoints):
    optimizer.apply_gradients(static.append_backward(loss, checkpoints=checkpoints))


def by_strategy(optimizer, loss, checkpoints):
    fleet.init(is_collective=True)
    chosen = strategy(recompute=True, recompute_configs={"checkpoints": [each.name for each in checkpoints]})
    fleet.distributed_optimizer(optimizer, chosen).minimize(loss)


def by_fluid(optimizer, loss, checkpoints):
    wrapper = fluid.optimizer.RecomputeOptimizer(optimizer)
    wrapper._set_checkpoints(checkpoints)
    wrapper.minimize(loss)


ROWS, WIDTH, LAYERS = 4096, 16, 8
HIDDEN_BYTES = ROWS * 8 * WIDTH * 4


def planned(append, has_checkpoints=True, between=lambda x: x):
    """The plan of layers whose hidden activations are far larger than their inputs and weights."""
    with fresh():
        outputs = [static.data("x", [ROWS, WIDTH])]
        for _ in range(LAYERS):
            outputs.append(
                static.nn.fc(static.nn.fc(between(outputs[-1]), 8 * WIDTH, activation="tanh"), WIDTH)
            )
        optimizer = oarlock.optimizer.Adam(grad_clip=nn.ClipGradByGlobalNorm(1.0))
        append(optimizer, outputs[-1].square().mean(), outputs if has_checkpoints else [])
        return static.plan(static.default_main_program(), "cpu")


@pytest.mark.parametrize("append", [by_append_backward, by_strategy, by_fluid])
def test_checkpoints_keep_one_layer_at_a_time(append):
    """That is its activation, the gradient of that, and all the checkpoints, which weigh as much as one."""
    plan = planned(append)
    assert plan.peak_bytes < 4 * HIDDEN_BYTES
    assert f"{2 * LAYERS + LAYERS} recompute" in str(plan)


def test_steps_on_the_host_delay_no_gradient_of_a_region():
    """The arena and the arrays between the segments each hold a layer's worth."""
    assert planned(by_append_backward, between=static.Print).peak_bytes < 6 * HIDDEN_BYTES


def test_clipping_keeps_no_activation_or_its_gradient_until_the_updates():
    assert LAYERS * HIDDEN_BYTES < planned(by_append_backward, False).peak_bytes < (LAYERS + 3) * HIDDEN_BYTES


def test_a_model_with_regions_is_saved_and_tested_without_them(tmp_path):
    x = static.data("x", [None, 4])
    layers = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(4, 4), nn.Silu())))
    y = recompute_sequential({"segments": 3}, layers, x)
    oarlock.optimizer.SGD(0.1).minimize(y.sum())
    main, executor = static.default_main_program(), static.Executor()
    assert static.plan(main, "cpu").flow.rewrites["recompute"]
    assert not static.plan(main.clone(for_test=True), "cpu", [y]).flow.rewrites
    executor.run(static.default_startup_program())
    static.save_inference_model(str(tmp_path / "model"), [x], [y], executor)
    loaded, _, fetches = static.load_inference_model(str(tmp_path / "model"), executor)
    expected = given = IMAGES[0, 0]
    for layer in layers[::2]:
        expected = expected @ np.array(layer.weight.get_value()) + np.array(layer.bias.get_value())
        expected = expected / (1 + np.exp(-expected))
    np.testing.assert_allclose(executor.run(loaded, {"x": given}, fetches)[0], expected, atol=1e-6)


def test_bad_checkpoints_are_refused():
    loss = static.nn.fc(static.data("x", [None, 4]), 1).sum()
    with pytest.raises(ValueError, match="no variable named 'missing'"):
        static.append_backward(loss, checkpoints=["missing"])
    with pytest.raises(TypeError, match="checkpoints must hold variables"):
        static.append_backward(loss, checkpoints=[3])
    with pytest.raises(NotImplementedError, match="enable_offload"):
        strategy(recompute_configs={"enable_offload": True})
    with pytest.raises(RuntimeError, match="call _set_checkpoints first"):
        fluid.optimizer.RecomputeOptimizer(oarlock.optimizer.SGD(0.1)).minimize(loss)


def test_a_cheap_value_is_not_kept(place):
    """The gradient of `clip` reads the scaled tensor, which follows from one that is kept for the scale's."""
    x, scale = static.data("x", [ROWS, WIDTH]), static.data("scale", [WIDTH])
    scale.stop_gradient, y = False, x
    for _ in range(LAYERS):
        y = (y * scale + 0.25).clip(-1, 1) @ oarlock.eye(WIDTH)
    (slope,) = static.gradients(y.sum(), scale)
    main = static.default_main_program()
    assert static.plan(main, "cpu", [slope]).peak_bytes < (LAYERS + 5) * ROWS * WIDTH * 4
    generator = np.random.default_rng(0)
    feed = {
        "x": generator.normal(size=x.shape).astype("float32"),
        "scale": np.linspace(-1.2, 1, WIDTH, dtype="float32"),
    }
    found, expected = (
        static.Executor(place, mode).run(main, feed, [slope]) for mode in ("compiled", "reference")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4)
