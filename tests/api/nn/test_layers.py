"""Layers, losses, metrics and initializers, against NumPy in float64."""

import copy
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


def held(variable):
    return np.array(static.global_scope().find_var(variable.name).get_tensor())


def test_a_state_dictionary_is_loaded_by_path_or_by_name(executor):
    model, other = TwoHeads(), TwoHeads()
    executor.run(static.default_startup_program())
    paths = ["gain", "trunk.0.weight", "trunk.0.bias", "trunk.last.weight", "alias.weight", "alias.bias"]
    assert list(model.state_dict()) == paths
    assert other.set_state_dict(model.state_dict()) == ([], [])
    assert np.array_equal(*executor.run(fetch_list=[each(np.float32(SCORES)) for each in (model, other)]))

    gain = np.float32([1, 2])
    with pytest.warns(UserWarning, match="no value for 'trunk.0.weight' and 4 more"):
        assert model.set_dict({"gain": gain, "head": gain}) == (paths[1:], ["head"])
    gain[0] = 7
    assert held(model.gain).tolist() == [1, 2]
    last = model.trunk["last"]
    assert last.load_dict({"linear_1.w_0": [[1, 2]] * 5}, use_structured_name=False) == ([], [])
    assert executor.run(fetch_list=[last(np.ones(5, "float32"))])[0].tolist() == [5, 10]


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (np.ones((5, 3), "float32"), ValueError, r"'alias.weight' must have shape \[3, 5\].*transpose"),
        (np.ones((3, 5)), TypeError, "must be float32, but the value is float64"),
    ],
)
def test_a_state_dictionary_that_does_not_fit_changes_nothing(bad, error, message):
    model = TwoHeads()
    static.Executor().run(static.default_startup_program())
    with pytest.raises(error, match=message):
        model.set_state_dict({"gain": np.float32([1, 2]), "alias.weight": bad})
    assert held(model.gain).tolist() == [3, 3]


def test_buffers_are_filled_once_and_written_by_assignment(executor):
    layer = nn.Layer()
    layer.register_buffer("noise", oarlock.randn([3]) * 2)
    layer.register_buffer("calls", np.zeros((), "int64"), persistable=False)
    layer.calls = layer.calls + 1
    assert [path for path, _ in layer.named_buffers()] == ["noise", "calls"]
    assert list(layer.state_dict()) == ["noise"]
    assert not layer.parameters()
    executor.run(static.default_startup_program())
    first, second = (executor.run(fetch_list=layer.buffers()) for _ in range(2))
    assert first[0].all()
    assert np.array_equal(first[0], second[0])
    assert (first[1], second[1]) == (1, 2)
    with pytest.raises(ValueError, match="cannot depend on 'x'"):
        layer.register_buffer("fed", static.data("x", [3]) + 1)


def test_a_deep_copy_starts_equal_and_has_its_own_parameters(executor):
    model = TwoHeads()
    model.gain.trainable = False
    early = copy.deepcopy(model)
    executor.run(static.default_startup_program())
    assert early.alias is early.trunk[0]
    assert [each.trainable for each in early.parameters()] == [False, True, True, True]
    assert np.array_equal(held(early.alias.weight), held(model.alias.weight))
    model.alias.set_state_dict({"weight": np.ones((3, 5), "float32"), "bias": [0] * 5})
    assert not (held(early.alias.weight) == 1).any()
    assert (held(copy.deepcopy(model).alias.weight) == 1).all()


def test_hooks_replace_inputs_and_outputs_until_removed():
    layer, seen = nn.Identity(), []
    before = layer.register_forward_pre_hook(lambda layer, inputs: inputs[0] + 1)
    layer.register_forward_pre_hook(lambda layer, inputs: inputs[0] * 10, prepend=True)
    layer.register_forward_post_hook(lambda layer, inputs, output: seen.append(output), always_call=True)
    layer.register_forward_post_hook(lambda layer, inputs, options, output: -output, with_kwargs=True)
    assert layer(2) == -21
    before.remove()
    assert layer(2) == -20
    with pytest.raises(TypeError):
        layer(None)
    assert seen == [21, 20, None]


def test_containers():
    relu, tanh, linear = nn.ReLU(), nn.Tanh(), nn.Linear(2, 3, bias_attr=False)
    chain = nn.Sequential(relu, tanh, relu).insert(1, linear)
    assert (list(chain), chain[-1], list(chain.state_dict())) == (
        [relu, linear, tanh, relu],
        relu,
        ["1.weight"],
    )
    layers = nn.LayerList(chain[:3])
    del layers[0]
    assert (layers.pop(), list(layers.state_dict())) == (tanh, ["0.weight"])
    named = nn.LayerDict({"layers": layers, "extra": nn.ParameterList([linear.weight])})
    named["more"] = nn.ParameterDict({"tied": linear.weight})
    assert list(named.state_dict()) == ["layers.0.weight", "extra.0", "more.tied"]
    assert (len(named.parameters()), "more" in named, named["extra"][-1].name) == (1, True, "linear_0.w_0")
    visited = []
    layers.apply(visited.append)
    assert visited == [linear, layers]
    assert repr(layers) == "LayerList(\n  (0): Linear(weight=float32[2, 3])\n)"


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


def test_losses_stay_finite_where_the_plain_formulas_do_not(executor):
    logits, labels = np.float32([[-1000, -30, 0, 30, 1000]]), np.float32([[1, 0, 1, 1, 1]])
    value, gradient = evaluate(executor, lambda x: nn.BCEWithLogitsLoss(reduction="none")(x, labels), logits)
    assert_allclose(value, [[1000, math.exp(-30), math.log(2), math.exp(-30), 0]], rtol=1e-6)
    assert_allclose(gradient, [[-1, math.exp(-30), -0.5, -math.exp(-30), 0]], rtol=1e-6)
    x = oarlock.to_tensor(logits, stop_gradient=False)
    others = [
        functional.sigmoid_focal_loss(x, labels, gamma=0.5),
        functional.soft_margin_loss(x, labels),
        functional.pairwise_distance(x, logits, epsilon=0),
        functional.cosine_similarity(x * 0, logits),
    ]
    assert np.isfinite(executor.run(fetch_list=static.gradients(others, x))).all()


def test_losses_of_a_batch_whose_size_is_fed(executor):
    x, label = static.data("x", [None, 3], "float64"), static.data("label", [None, 3], "float64")
    loss = functional.kl_div(x, label, "batchmean")
    (value,) = executor.run(feed={"x": LOG_PROBABILITIES, "label": ONE_HOT}, fetch_list=[loss])
    assert_allclose(value, -(ONE_HOT * LOG_PROBABILITIES).sum() / 4)
    with pytest.raises(ValueError, match="must have the shape of the input"):
        executor.run(feed={"x": LOG_PROBABILITIES, "label": ONE_HOT[:1]}, fetch_list=[loss])


def test_widths_that_depend_on_the_data(executor):
    ids = static.data("ids", [None], "int64")
    fetches = [functional.one_hot(ids), functional.sequence_mask(ids), functional.one_hot(ids, 4)]
    inferred, mask, given = executor.run(feed={"ids": [2, 0]}, fetch_list=fetches)
    assert (inferred.tolist(), mask.tolist()) == ([[0, 0, 1], [1, 0, 0]], [[1, 1], [0, 0]])
    assert given.shape == (2, 4)
    with pytest.raises(IndexError, match="4 is out of range: there are 4 classes"):
        executor.run(feed={"ids": [4]}, fetch_list=fetches)


def test_hard_gumbel_samples_follow_the_softmax(executor):
    oarlock.seed(1)
    logits = np.tile(np.log([0.1, 0.3, 0.6]), (4000, 1))
    value, gradient = evaluate(executor, lambda x: functional.gumbel_softmax(x, 0.5, True) * WEIGHTS, logits)
    assert np.isin(value / WEIGHTS, [0, 1]).all()
    assert_allclose((value / WEIGHTS).mean(0), [0.1, 0.3, 0.6], atol=0.03)
    assert (gradient[:, 0] <= 1e-12).all()
    assert gradient[:, 2].mean() > 0.1


def test_prelu_as_a_function(executor):
    x = SCORES.reshape(2, 2, 3)
    results = [static.nn.prelu(x, mode, data_format="NLC") for mode in ("all", "channel", "element")]
    shapes = [each.shape for each in static.default_main_program().all_parameters()]
    assert shapes == [[1], [1, 1, 1, 3], [1, 2, 3]]
    executor.run(static.default_startup_program())
    assert_allclose(executor.run(fetch_list=results), [np.maximum(x, x / 4)] * 3)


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


def first_values(executor, chosen, *shapes):
    weights = [static.create_parameter(shape, "float64", default_initializer=chosen) for shape in shapes]
    oarlock.seed(1)
    executor.run(static.default_startup_program())
    return list(map(held, weights))


@pytest.mark.parametrize(("low", "high"), [(-3, 2), (11, math.inf)])
def test_a_truncated_normal_has_the_normal_distribution_between_its_bounds(executor, low, high):
    (values,) = first_values(executor, initializer.TruncatedNormal(1, 2, low, high), [10000])
    assert low < values.min() < values.max() < high
    above = np.vectorize(lambda x: math.erfc((x - 1) / 2 / math.sqrt(2)))
    shares = (above(low) - above(np.sort(values))) / (above(low) - above(high))
    assert_allclose(shares, np.linspace(0, 1, 10000), atol=0.02)


def test_orthogonal(executor):
    square, wide = first_values(executor, initializer.Orthogonal(2), [9, 9], [4, 3, 3])
    assert_allclose(square @ square.T, np.eye(9) * 4, atol=1e-12)
    assert_allclose(np.einsum("aij,bij->ab", wide, wide), np.eye(4) * 4, atol=1e-12)


def test_a_bilinear_filter_is_a_tent(executor):
    even, odd = first_values(executor, initializer.Bilinear(), [1, 1, 4, 4], [2, 1, 3, 3])
    assert_allclose(even[0, 0], np.outer(*[[0.25, 0.75, 0.75, 0.25]] * 2))
    assert_allclose(odd[1, 0], np.outer(*[[0.5, 1, 0.5]] * 2))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: nn.Linear(-1, 2), ValueError, "must be known"),
        (lambda x: nn.Linear(3, 4, initializer.Assign(SCORES)), ValueError, r"\[4, 3\].*\[3, 4\]"),
        (lambda x: nn.Linear(3, 4, initializer.Constant), TypeError, "ParamAttr"),
        (lambda x: nn.Sequential([nn.ReLU(), nn.ReLU()]), TypeError, "instance of nn.Layer"),
        (lambda x: oarlock.ParamAttr(regularizer=0.1), TypeError, "L2Decay"),
        (lambda x: static.nn.fc(x.T, 2), ValueError, "must be known"),
        (lambda x: static.nn.fc(x, 2, activation="rleu"), ValueError, "use one of"),
        (lambda x: nn.LayerDict({"train": nn.ReLU()}), ValueError, "choose another key"),
        (lambda x: nn.LayerList([nn.ReLU()])[1], IndexError, "out of range for 1 layers"),
        (lambda x: initializer.TruncatedNormal(10, 0.1), ValueError, "more than 7 deviations"),
        (lambda x: initializer.KaimingNormal(nonlinearity="gelu"), ValueError, "must be one of"),
        (lambda x: functional.prelu(x, WEIGHTS[:2]), ValueError, "one for each channel"),
        (lambda x: functional.maxout(x, 2), ValueError, "a multiple of 2"),
        (lambda x: functional.silu(x, inplace=True), NotImplementedError, "inplace"),
        (lambda x: functional.one_hot(x, 3), TypeError, "integer ids"),
        (lambda x: functional.binary_cross_entropy(x[:, :1], x[:, 0]), ValueError, "shape of the input"),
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


def test_a_global_initializer_replaces_defaults_but_not_a_given_one(executor):
    initializer = oarlock.nn.initializer
    initializer.set_global_initializer(initializer.Constant(2), initializer.Constant(3))
    try:
        usual, given = oarlock.nn.Linear(1, 1), oarlock.nn.Linear(1, 1, initializer.Constant(5))
    finally:
        initializer.set_global_initializer(None)
    fetches = [usual.weight, usual.bias, given.weight, oarlock.nn.Linear(1, 1).bias]
    executor.run(oarlock.static.default_startup_program())
    assert [each.item() for each in executor.run(fetch_list=fetches)] == [2, 3, 5, 0]
