"""The files in tests/saved/, which every later release must open with these tests unchanged."""

import math

import numpy as np
import pytest

import oarlock
from oarlock import static
from support import ROOT

PREFIX = ROOT / "tests" / "saved" / "version_1"
# Which inputs dropout kept in each step of the run that wrote the checkpoint after its third.
KEPT = ["101001111001", "011100100110", "000110100100", "011011010100", "101001011001"]


def wave(*shape, phase=0.0):
    return np.sin(np.arange(math.prod(shape)) * 1.7 + phase).reshape(shape).astype("float32")


def test_the_checkpoint_resumes_its_run(executor):
    kept = oarlock.nn.functional.dropout(static.data("x", [None, 3]), 0.5)
    parameter = static.create_parameter([3, 2], "float32", "w")
    scheduler = oarlock.optimizer.lr.ExponentialDecay(0.1, gamma=0.5)
    oarlock.optimizer.Adam(scheduler).minimize(oarlock.square(kept @ parameter - 1).mean())
    static.load(static.default_main_program(), PREFIX)

    x, weight, first, second = wave(4, 3, phase=1), wave(3, 2).astype("float64"), 0, 0
    for step, mask in enumerate(KEPT, 1):
        inputs = x * 2.0 * np.array([*map(int, mask)]).reshape(4, 3)
        gradient = inputs.T @ (inputs @ weight - 1) / 4
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        direction = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        weight = weight - 0.1 * 0.5 ** (step - 1) * direction
        if step > 3:
            results = executor.run(feed={"x": x}, fetch_list=[kept, parameter])
            scheduler.step()
            np.testing.assert_array_equal(results[0], inputs)
            np.testing.assert_allclose(results[1], weight, atol=2e-6)


def expected_features(image):
    padded = np.pad(image.astype("float64"), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
    bias, scale, shift, mean, variance = (wave(3, 1, 1, phase=phase) for phase in range(1, 6))
    convolved = np.einsum("nchwij,ocij->nohw", windows, wave(3, 2, 3, 3)) + bias
    rows = np.maximum((convolved - mean) / np.sqrt(variance + 2 + 1e-5) * scale + shift + 1, 0).reshape(
        -1, 12
    )
    normalized = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
    return normalized * wave(12, phase=6) + wave(12, phase=7)


def test_the_model_gives_its_results(executor):
    program, feed_names, fetch_vars = static.load_inference_model(PREFIX, executor)
    assert feed_names == ["image", "count"]
    constants = [
        *(np.array([value]) for value in (2**63 - 1, 2**53 + 1, 0.9, -0.0, -math.inf, math.nan)),
        np.array([True, False]),
        np.array([1.5, -2], oarlock.bfloat16),
    ]
    for batch, count in [(2, 0), (3, 4)]:
        image = wave(batch, 2, 4, 4, phase=0.3)
        result, *rest = executor.run(program, {"image": image, "count": count}, fetch_vars)
        looped = expected_features(image) * (2 - 0.5**count)
        np.testing.assert_allclose(result, -looped if count > 2 else looped + 10, atol=2e-5)
        assert [(each.dtype, each.tobytes()) for each in rest] == [
            (each.dtype, each.tobytes()) for each in constants
        ]


def layer_and_optimizer():
    layer = oarlock.nn.Linear(3, 2)
    optimizer = oarlock.optimizer.Adam(oarlock.optimizer.lr.ExponentialDecay(0.1, gamma=0.5))
    optimizer.minimize(layer(static.data("x", [None, 3])).sum())
    static.Executor().run(static.default_startup_program())
    return layer, optimizer


def assert_one_step_was_taken(layer, optimizer=None):
    """Adam's first step on a gradient of ones moves each weight by the rate."""
    np.testing.assert_allclose(np.array(layer.weight.get_value()), wave(3, 2) - 0.1, atol=1e-6)
    np.testing.assert_allclose(np.array(layer.bias.get_value()), [-0.1, -0.1], atol=1e-6)
    if optimizer is not None:
        state = optimizer.state_dict()
        np.testing.assert_allclose(state["linear_0.w_0_moment1_0"], np.full((3, 2), 0.1), rtol=1e-6)
        assert state["linear_0.w_0_beta2_pow_acc_0"] == 0.999 * 0.999


@pytest.fixture(params=["0.1.0", "0.2.0"])
def release(request):
    return PREFIX.with_name(f"release_{request.param}")


@pytest.mark.parametrize("is_whole", [False, True])
def test_state_dicts_under_paddles_names(release, is_whole):
    layer, optimizer = layer_and_optimizer()
    if is_whole:
        static.load(static.default_main_program(), release / "net")
    else:
        layer.set_state_dict(oarlock.load(release / "net.pdparams"))
        optimizer.set_state_dict(oarlock.load(release / "net.pdopt"))
    assert_one_step_was_taken(layer, optimizer)
    assert optimizer.get_lr() == 0.05
    nested = oarlock.load(release / "nested.pdstates")
    halves, rest = nested["halves"]
    assert (nested["epoch"], halves.dtype, halves.tolist()) == (3, oarlock.bfloat16, [1.5, -2])
    assert rest == (2, None) and type(rest[0]) is np.float32


def test_fluids_files(release):
    (layer, optimizer), executor = layer_and_optimizer(), static.Executor()
    oarlock.fluid.io.load_params(executor, release / "variables")
    assert_one_step_was_taken(layer)
    assert sorted(static.load_program_state(release / "variables")) == ["linear_0.b_0", "linear_0.w_0"]
    with static.scope_guard(static.Scope()):
        oarlock.fluid.io.load_persistables(executor, release, filename="combined")
        assert_one_step_was_taken(layer, optimizer)


def test_a_checkpoint_in_paddles_two_files():
    layer, optimizer = layer_and_optimizer()
    static.load(static.default_main_program(), PREFIX.with_name("release_0.2.0") / "run")
    assert_one_step_was_taken(layer, optimizer)
    assert optimizer.get_lr() == 0.05
