"""Layers, losses, metrics and initializers, against NumPy in float64."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oarlock
from oarlock import nn, static
from oarlock.nn import functional, initializer

SCORES = np.random.default_rng(0).normal(size=(4, 3))
LOG_PROBABILITIES = SCORES - np.log(np.exp(SCORES).sum(1, keepdims=True))
LABELS = np.array([0, -100, 2, 1])
ONE_HOT = (LABELS[:, None] == np.arange(3)).astype(np.float64)
WEIGHTS = np.array([0.5, 2.0, 3.0])


def evaluate(executor, build, scores=SCORES):
    """The value of `build(x)`, and the gradient of its sum."""
    x = static.data("x", [None, *scores.shape[1:]], scores.dtype)
    x.stop_gradient = False
    result = build(x)
    return executor.run(feed={"x": scores}, fetch_list=[result, *static.gradients(result, x)])


class TwoHeads(nn.Layer):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), ("last", nn.Linear(5, 2, bias_attr=False)))
        self.alias = self.trunk[0]
        self.gain = self.create_parameter([2], default_initializer=initializer.Constant(3))

    def forward(self, x):
        return self.trunk(x) * self.gain


def test_a_layer_lists_what_it_owns_once():
    model = TwoHeads()
    assert [(path, parameter.name) for path, parameter in model.named_parameters()] == [
        ("gain", "two_heads_0.w_0"),
        ("trunk.0.weight", "linear_0.w_0"),
        ("trunk.0.bias", "linear_0.b_0"),
        ("trunk.last.weight", "linear_1.w_0"),
    ]
    assert [type(layer) for layer in model.sublayers()] == [nn.Sequential, nn.Linear, nn.Tanh, nn.Linear]
    assert not model.eval().trunk["last"].training
    assert model.train().alias.training


def test_a_layer_works_in_a_second_program(executor):
    model, other = TwoHeads(), static.Program()
    with static.program_guard(other):
        result = model(static.data("x", [None, 3]))
    executor.run(static.default_startup_program())
    value, gain, first, bias, last = executor.run(
        other, {"x": np.float32(SCORES)}, [result, *model.parameters()]
    )
    assert_allclose(value, np.tanh(SCORES @ first + bias) @ last * 3, atol=1e-5)
    assert (gain == 3).all()


def test_fc_flattens_and_sums_its_inputs(executor):
    feed = {"x": SCORES.reshape(2, 2, 3), "y": SCORES[:2]}
    inputs = [static.data("x", [None, 2, 3], "float64"), static.data("y", [None, 3], "float64")]
    result = static.nn.fc(inputs, 4, bias_attr=initializer.Constant(0.5), activation="relu")
    executor.run(static.default_startup_program())
    value, first, second = executor.run(feed=feed, fetch_list=[result, "fc_0.w_0", "fc_0.w_1"])
    assert_allclose(value, np.maximum(SCORES.reshape(2, 6) @ first + SCORES[:2] @ second + 0.5, 0))
    assert static.nn.fc(inputs[0], 4, num_flatten_dims=2).shape == [-1, 2, 4]


def test_parameters_of_one_name_are_shared():
    first, second = (nn.Linear(3, 3, oarlock.ParamAttr("tied")) for _ in range(2))
    assert first.weight is second.weight
    assert [op.type for op in static.default_startup_program().global_block().ops].count("uniform") == 1
    with pytest.raises(ValueError, match="choose another name"):
        nn.Linear(3, 4, "tied")


@pytest.mark.parametrize(
    ("layer", "formula"),
    [
        (nn.ReLU, lambda x: np.maximum(x, 0)),
        (nn.Sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        (nn.GELU, lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
        (lambda: nn.GELU(True), lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
    ],
    ids=["relu", "sigmoid", "gelu", "approximate gelu"],
)
def test_activation(executor, layer, formula):
    value, gradient = evaluate(executor, layer())
    assert_allclose(value, formula(SCORES))
    assert_allclose(gradient, (formula(SCORES + 1e-6) - formula(SCORES - 1e-6)) / 2e-6, atol=1e-8)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("weight", "smoothing"), [(None, 0), (WEIGHTS, 0), (None, 0.3), (WEIGHTS, 0.3)])
def test_cross_entropy(executor, reduction, weight, smoothing):
    loss = nn.CrossEntropyLoss(weight, reduction=reduction, label_smoothing=smoothing)
    value, gradient = evaluate(executor, lambda x: loss(x, LABELS[:, None]))
    targets = ONE_HOT * (1 - smoothing) + ONE_HOT.sum(1, keepdims=True) * smoothing / 3
    shares = (targets @ (np.ones(3) if weight is None else weight))[:, None]
    shares /= shares.sum() if reduction == "mean" else 1
    rows = -(targets * LOG_PROBABILITIES).sum(1, keepdims=True) * shares
    assert_allclose(value, rows if reduction == "none" else rows.sum(), strict=True)
    assert_allclose(gradient, (np.exp(LOG_PROBABILITIES) - targets) * shares, atol=1e-12)


def test_cross_entropy_on_another_axis(executor):
    value, _ = evaluate(
        executor, lambda x: functional.cross_entropy(x.T, LABELS, WEIGHTS, reduction="none", axis=0)
    )
    assert_allclose(value, -(ONE_HOT * WEIGHTS * LOG_PROBABILITIES).sum(1), strict=True)


def test_soft_labels_leave_masked_classes_out(executor):
    scores, labels = np.array([[0, 0, -np.inf], [0, 0, 0]]), np.array([[0.25, 0.75, 0], [0, 0, 1]])
    value, gradient = evaluate(
        executor, lambda x: functional.cross_entropy(x, labels, soft_label=True), scores
    )
    assert_allclose(value, math.log(6) / 2)
    assert_allclose(gradient, ([[1 / 2, 1 / 2, 0], [1 / 3] * 3] - labels) / 2)


def test_cross_entropy_of_probabilities_with_zeros(executor):
    loss = nn.CrossEntropyLoss(use_softmax=False, reduction="sum")
    value, gradient = evaluate(executor, lambda x: loss(x, np.array([1])), np.array([[0, 0.25, 0.75]]))
    assert_allclose(value, math.log(4))
    assert_allclose(gradient, [[0, -4, 0]])


@pytest.mark.parametrize("weight", [None, WEIGHTS])
def test_mean_cross_entropy_with_every_label_ignored_is_zero(executor, weight):
    value, gradient = evaluate(executor, lambda x: functional.cross_entropy(x, np.full(4, -100), weight))
    assert value == 0
    assert not gradient.any()


def test_softmax_with_cross_entropy(executor):
    results = functional.softmax_with_cross_entropy(SCORES, LABELS, return_softmax=True)
    losses, probabilities = executor.run(fetch_list=results)
    assert_allclose(losses, -(ONE_HOT * LOG_PROBABILITIES).sum(1, keepdims=True), strict=True)
    assert_allclose(probabilities, np.exp(LOG_PROBABILITIES))


def test_mean_squared_error(executor):
    value, gradient = evaluate(executor, lambda x: nn.MSELoss()(x, ONE_HOT))
    assert_allclose(value, np.mean((SCORES - ONE_HOT) ** 2))
    assert_allclose(gradient, (SCORES - ONE_HOT) / 6)


def test_accuracy(executor):
    scores, labels = np.float32([[3, 2, 1]] * 4), np.array([0, 1, 1, 2])
    fetches = [oarlock.metric.accuracy(scores, labels), static.accuracy(scores, labels[:, None], k=2)]
    assert executor.run(fetch_list=fetches) == [0.25, 0.75]


@pytest.mark.parametrize(
    ("chosen", "mean", "deviation", "is_uniform"),
    [
        (None, 0, (2 / 300) ** 0.5, True),
        (initializer.Uniform(1, 3), 2, 3**-0.5, True),
        (initializer.Normal(1, 2), 1, 2, False),
        (initializer.XavierNormal(gain=2), 0, 2 * (2 / 300) ** 0.5, False),
        (initializer.KaimingNormal(), 0, (2 / 100) ** 0.5, False),
        (initializer.KaimingUniform(nonlinearity="tanh", mode="fan_out"), 0, 5 / 3 / 200**0.5, True),
    ],
)
def test_random_initializer(executor, chosen, mean, deviation, is_uniform):
    weight = nn.Linear(100, 200, chosen).weight
    oarlock.seed(1)
    executor.run(static.default_startup_program())
    standard = (np.array(static.global_scope().find_var(weight.name).get_tensor()) - mean) / deviation
    assert_allclose([standard.mean(), standard.std()], [0, 1], atol=0.03)
    assert (np.abs(standard).max() < 1.74) == is_uniform


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: nn.Linear(-1, 2), ValueError, "must be known"),
        (lambda x: nn.Linear(3, 4, initializer.Assign(SCORES)), ValueError, r"\[4, 3\].*\[3, 4\]"),
        (lambda x: nn.Linear(3, 4, initializer.Constant), TypeError, "ParamAttr"),
        (lambda x: nn.Sequential([nn.ReLU(), nn.ReLU()]), TypeError, "instance of nn.Layer"),
        (lambda x: oarlock.ParamAttr(regularizer=0.1), NotImplementedError, "weight_decay"),
        (lambda x: static.nn.fc(x.T, 2), ValueError, "must be known"),
        (lambda x: static.nn.fc(x, 2, activation="rleu"), ValueError, "use one of"),
        (lambda x: functional.cross_entropy(x, x), TypeError, "soft_label=True"),
        (lambda x: functional.cross_entropy(x, np.zeros((4, 2), int)), ValueError, "one label for each row"),
        (lambda x: functional.cross_entropy(x, LABELS, WEIGHTS[:2]), ValueError, "each class"),
        (lambda x: functional.cross_entropy(x, LABELS, reduction="avg"), ValueError, "'mean', 'sum'"),
    ],
)
def test_bad_arguments(build, error, message):
    x = static.data("x", [None, 3])
    with pytest.raises(error, match=message):
        build(x)
