"""16-bit floats: what is computed in float32 stays so between ops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock
from oarlock import static
from oarlock.nn import functional
from support.onnx_models import model_of

X = np.float16([[400, -400, 0, 0]])


def test_a_layer_norm_of_small_onnx_ops_does_not_overflow(place, mode):
    from oarlock.onnx import backend

    model = model_of(
        """norm (float16[1, 4] x) => (float16[1, 4] y) {
            mean = ReduceMean <axes = [-1]> (x)
            centred = Sub (x, mean)
            squares = Pow (centred, two)
            variance = ReduceMean <axes = [-1]> (squares)
            spread = Sqrt (variance)
            y = Div (centred, spread)
        }""",
        two=np.array(2, "float16"),
    )
    assert_array_equal(
        backend.prepare(model, place, mode=mode).run([X])[0], np.float16([[2**0.5, -(2**0.5), 0, 0]])
    )


MOVES = {
    "nothing": lambda y: y,
    "views": lambda y: y.reshape([2, 2]).T.T.flatten().unsqueeze(0),
    "a copy": lambda y: y.clone(),
    "slices": lambda y: oarlock.concat(oarlock.split(y, 2, 1), 1),
    "a gather": lambda y: oarlock.gather(y, np.arange(4), 1),
    "padding": lambda y: functional.pad(y, [0, 0, 1, 1])[:, 1:5],
    "a choice": lambda y: oarlock.where(y > 0, y, 0),
    "a sort": lambda y: oarlock.sort(y, descending=True),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_moving_or_fetching_an_intermediate_does_not_round_it_for_its_readers(executor, move):
    squares = (x := static.data("x", [1, 4], "float16")) * x
    root, fetched = executor.run(feed={"x": X}, fetch_list=[move(squares).sqrt(), squares])
    assert_array_equal(root, np.abs(X), strict=True)
    assert_array_equal(fetched, np.float16([[np.inf, np.inf, 0, 0]]), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_users_cast_and_state_round(executor, dtype):
    state = static.create_global_var([1], 1, dtype, persistable=True)
    nudged = state + 2**-12
    fetches = [nudged - 1, nudged.astype(dtype) - 1, nudged.astype("float32").astype(dtype) - 1]
    fetches.append(oarlock.assign(nudged, state) - 1)
    executor.run(static.default_startup_program())
    assert [each.item() for each in executor.run(fetch_list=fetches)] == [2**-12, 0, 0, 0]


def test_a_number_that_float16_cannot_hold_keeps_its_value(executor):
    x = static.data("x", [1, 4], "float16")
    values = executor.run(feed={"x": X}, fetch_list=[x / 100_000, x / (abs(x) + 1e-12), x * 1e-8 * 1e6])
    assert_array_equal(values, np.float16([X / np.float32(1e5), np.sign(X), X / 100]), strict=True)


def test_tests_and_numbers_agree_with_the_values_that_are_fetched(executor):
    x = static.data("x", [2], "float16")
    squares = x * x
    cases = [
        (oarlock.nan_to_num(squares, posinf=7), [1, 7]),
        (oarlock.isneginf(-squares), [False, True]),
        (x / 10 == 0.1, [True, False]),
        ((x[0] * 0.3 * 10).ceil(), 3),
        (squares.sum(dtype="float16").sqrt(), 400),
        (x / 3 == static.nn.cond(x[0] > 0, lambda: (x / 3).max(), lambda: x[0]), [False, True]),
        (squares > squares / 2, [True, True]),
    ]
    values = executor.run(feed={"x": np.float16([1, 400])}, fetch_list=[each for each, _ in cases])
    assert [each.tolist() for each in values] == [expected for _, expected in cases]


def test_casts_that_meet_are_not_in_the_plan():
    x = static.data("x", [1, 4], "float16")
    plan = static.plan(static.default_main_program(), "cpu", [((x * x).T + x.T).sqrt()])
    assert [str(each.target) for each in plan.transforms if each.kind == "dtype"] == ["float32"] * 2 + [
        "float16"
    ]


def classes(x):
    return oarlock.zeros([oarlock.shape(x)[0]], "int64")


def filled(x, value):
    return oarlock.full_like(x, value)


LOSSES = {
    "cross_entropy": lambda x: functional.cross_entropy(x, classes(x)),
    "weighted": lambda x: functional.cross_entropy(x, classes(x), oarlock.ones([4], x.dtype)),
    "smoothed": lambda x: functional.cross_entropy(x, classes(x), label_smoothing=0.25),
    "soft": lambda x: functional.cross_entropy(x, filled(x, 0.25), soft_label=True, label_smoothing=0.25),
    "of probabilities": lambda x: functional.cross_entropy(x, classes(x), use_softmax=False),
    "with softmax": lambda x: functional.softmax_with_cross_entropy(x, classes(x).unsqueeze(1)).mean(),
    "nll": lambda x: functional.nll_loss(x, classes(x)),
    "binary": lambda x: functional.binary_cross_entropy(x, filled(x, 1)),
    "with logits": lambda x: functional.binary_cross_entropy_with_logits(x, filled(x, 1)),
    "focal": lambda x: functional.sigmoid_focal_loss(x * 4, filled(x, 0), reduction="mean"),
    "soft margin": lambda x: functional.soft_margin_loss(x, filled(x, 1)),
    "log": lambda x: functional.log_loss(x, filled(x, 1)).mean(),
    "kl": lambda x: functional.kl_div(x, filled(x, 4)),
    "kl by batch": lambda x: functional.kl_div(x, filled(x, 4), "batchmean"),
    "dice": lambda x: functional.dice_loss(x, classes(x).unsqueeze(1)),
    "mse": lambda x: functional.mse_loss(x, filled(x, 4)),
    "mse of large errors": lambda x: functional.mse_loss(x * 400, filled(x, 0)) / 1000,
    "l1": lambda x: functional.l1_loss(x, filled(x, 4)),
    "smooth l1": lambda x: functional.smooth_l1_loss(x, filled(x, 4)),
    "ranking": lambda x: functional.margin_ranking_loss(x, filled(x, 4), filled(x, 1)),
    "hinge": lambda x: functional.hinge_embedding_loss(x, filled(x, 1)),
    "cosine": lambda x: functional.cosine_embedding_loss(x * 400, filled(x, -400), classes(x) + 1),
    "triplet": lambda x: functional.triplet_margin_loss(x * 400, filled(x, 0), filled(x, 200)),
}


@pytest.mark.rotated
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_of_more_rows_than_float16_can_count(executor, loss):
    """The op table holds float64 to NumPy and to finite differences."""
    rows = np.tile([0.25, 0.5, 0.75, 0.875], (70_000, 1))
    results = []
    for dtype, count in (("float64", None), ("float16", None), ("float16", len(rows))):
        with static.program_guard(static.Program()):
            x = static.data("x", [count, 4], dtype)
            x.stop_gradient = False
            value = loss(x)
            # Scaled, as in mixed-precision training, since the gradients themselves are subnormal.
            fetches = [value, *static.gradients(value, x, oarlock.full_like(value, 1024))]
            assert [each.dtype for each in fetches] == [dtype] * 2
            results.append(executor.run(feed={"x": rows.astype(dtype)}, fetch_list=fetches))
    for found in results[1:]:
        for value, expected in zip(found, results[0], strict=True):
            assert_allclose(value, expected, rtol=4e-3, atol=1e-3 * np.abs(expected).max())


def test_cross_entropy_of_many_rows_and_classes():
    x = static.data("x", [None, 3200], "float16")
    x.stop_gradient = False
    loss = functional.cross_entropy(x, classes(x))
    feed = {"x": np.zeros((8192, 3200), "float16")}
    value, gradient = static.Executor().run(feed=feed, fetch_list=[loss, *static.gradients(loss, x)])
    assert value == np.float16(np.log(3200))
    assert_array_equal(gradient[-1], np.float16((1 / 3200 - np.eye(1, 3200)[0]) / 8192))


def test_label_smoothing_over_more_classes_than_float16_can_count(executor):
    x = static.data("x", [1, 70_000], "float16")
    fetches = [
        functional.label_smooth(x, epsilon=0.5).sum(),
        functional.cross_entropy(x, x, label_smoothing=0.5),
    ]
    values = executor.run(feed={"x": np.zeros((1, 70_000), "float16")}, fetch_list=fetches)
    assert_allclose(values, [0.5, 0.5 * np.log(70_000)], rtol=1e-3)
