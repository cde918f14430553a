"""Activations, losses, initializers and the state of layers under Paddle and under Oarlock.

The cases of a table are one program, since a compilation for each would be slow.
"""

import numpy as np
import pytest

import oarlock
from support.parity import assert_same, paddle, run

RANDOM = np.random.default_rng(0)
KINKS = np.float32([-4, -3, -2, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2, 3, 4, 6, 7, 25]).reshape(2, 4, 2, 1)
FIRST, SECOND, THIRD = RANDOM.normal(size=(3, 4, 3)).astype(np.float32)
SHARES, TARGETS = RANDOM.dirichlet(np.ones(3), (2, 4)).astype(np.float32)
LABELS, WEIGHTS, SIGNS = np.array([2, 0, 1, 1]), np.float32([0.5, 2, 3]), np.float32([1, -1, -1, 1])

# A layer's name, and its arguments.
ACTIVATIONS = [
    *[
        (name,)
        for name in ("ReLU6", "Silu", "SiLU", "Swish", "Mish", "Hardswish", "Hardsigmoid", "Tanhshrink")
    ],
    *[(name,) for name in ("Softsign", "LogSigmoid", "Softplus", "SELU", "Identity")],
    ("LeakyReLU", 0.2),
    ("ThresholdedReLU", 0.5, -2.0),
    ("ELU", 2.0),
    ("CELU", 2.0),
    ("CELU", -3.0),
    ("SELU", 1.5, 0.5),
    ("GELU", True),
    ("Softplus", 2.0, 2.0),
    ("Hardtanh", -2.0, 0.5),
    ("Hardshrink", 1.0),
    ("Softshrink", 1.0),
    ("GLU", 1),
    ("Maxout", 2),
    ("LogSoftmax", 2),
    ("PReLU",),
    ("PReLU", 4, 0.1),
]


def with_gradients(p, result, inputs):
    return [result, *p.static.gradients(p.sin(result), inputs)]


def test_activations_at_their_kinks(executor):
    def script(p, tensor):
        fetches = []
        for name, *arguments in ACTIVATIONS:
            layer, x = getattr(p.nn, name)(*arguments), tensor(KINKS)
            result = layer(x)
            fetches += [result, *p.static.gradients(result * 3, [x, *layer.parameters()])]
        x, slopes = tensor(KINKS.reshape(2, 2, 1, 4)), tensor(SIGNS / 2)
        fetches += with_gradients(p, p.nn.functional.prelu(x, slopes, "NHWC"), [x, slopes])
        x = tensor(KINKS)
        return fetches + with_gradients(p, p.nn.functional.hardsigmoid(x, 0.25, 0.75), [x])

    assert_same(executor, script, atol=3e-6)


def test_second_order_gradients(executor):
    def script(p, tensor):
        fetches = []
        for name in ("elu", "celu", "softplus", "leaky_relu"):
            x = tensor(FIRST)
            (slope,) = p.static.gradients(getattr(p.nn.functional, name)(x) * x, x)
            fetches += p.static.gradients(slope * slope, x)
        return fetches

    assert_same(executor, script)


# A layer or function, its inputs that get gradients, its other inputs, and its options.
PAIRS = [
    ("NLLLoss", [FIRST], [LABELS], {"weight": WEIGHTS, "ignore_index": 0}),
    ("NLLLoss", [FIRST.reshape(2, 3, 2)], [LABELS.reshape(2, 2)], {"reduction": "none"}),
    ("L1Loss", [FIRST, SECOND], [], {"reduction": "sum"}),
    ("SmoothL1Loss", [FIRST, SECOND], [], {"delta": 0.5}),
    ("SmoothL1Loss", [FIRST], [SECOND], {"delta": 2.0, "is_huber": False, "reduction": "none"}),
    ("BCELoss", [SHARES], [TARGETS], {"weight": WEIGHTS}),
    ("BCEWithLogitsLoss", [FIRST.round()], [TARGETS], {"weight": WEIGHTS, "pos_weight": WEIGHTS[::-1]}),
    ("BCEWithLogitsLoss", [FIRST], [np.where(SECOND > 0, TARGETS, -100)], {}),
    ("KLDivLoss", [FIRST], [TARGETS.round(1)], {"reduction": "batchmean"}),
    ("KLDivLoss", [FIRST], [SECOND], {"log_target": True}),
    ("SoftMarginLoss", [FIRST], [np.sign(SECOND)], {}),
    ("MarginRankingLoss", [FIRST, SECOND], [np.sign(THIRD)], {"margin": 0.3}),
    ("HingeEmbeddingLoss", [FIRST], [np.sign(SECOND)], {"margin": 0.3}),
    ("CosineEmbeddingLoss", [FIRST, SECOND], [SIGNS], {"margin": -0.5, "reduction": "none"}),
    ("TripletMarginLoss", [FIRST, SECOND, THIRD], [], {"p": 3.0, "swap": True, "margin": 0.5}),
    ("CosineSimilarity", [FIRST, SECOND[:1]], [], {"axis": 0}),
    ("PairwiseDistance", [FIRST, SECOND], [], {"keepdim": True, "epsilon": 0.1}),
    ("PairwiseDistance", [FIRST, SECOND], [], {"p": np.inf}),
    ("log_loss", [SHARES[:, :1]], [TARGETS[:, :1]], {"epsilon": 0.01}),
    ("sigmoid_focal_loss", [FIRST], [TARGETS.round()], {"normalizer": WEIGHTS[2:], "gamma": 1.5}),
    ("dice_loss", [SHARES], [LABELS[:, None]], {"epsilon": 0.1}),
    ("label_smooth", [SHARES], [], {}),
    ("label_smooth", [SHARES], [TARGETS[:1]], {"epsilon": 0.3}),
    ("bilinear", [FIRST, SECOND[:, :2], THIRD.reshape(2, 3, 2), SHARES[:1, :2]], [], {}),
]


def test_losses_and_distances(executor):
    def script(p, tensor):
        def constant(values):
            variable = tensor(values)
            variable.stop_gradient = True
            return variable

        fetches = []
        for name, sources, others, options in PAIRS:
            given = {key: constant(each) if np.ndim(each) else each for key, each in options.items()}
            inputs = [*map(tensor, sources), *map(constant, others)]
            if name.islower():
                result = getattr(p.nn.functional, name)(*inputs, **given)
            else:
                result = getattr(p.nn, name)(**given)(*inputs)
            fetches += with_gradients(p, result, inputs[: len(sources)])
        return fetches

    assert_same(executor, script)


def test_ids_and_lengths_as_rows(executor):
    def script(p, tensor):
        ids, functional = tensor(LABELS.reshape(2, 2)), p.nn.functional
        only = functional.gumbel_softmax(tensor(np.float32([[0, 99, 0]])), 0.5, hard=True)
        masks = functional.sequence_mask(ids), functional.sequence_mask(ids, 3, "float32")
        return [functional.one_hot(ids, 4), *masks, only]

    assert_same(executor, script)


def test_initializers(executor):
    def script(p, tensor):
        chosen = p.nn.initializer
        copying = p.static.create_parameter([6, 2, 4, 3], "float32", default_initializer=chosen.Dirac(2))
        rotation = p.static.create_parameter([5, 2], "float32", default_initializer=chosen.Orthogonal(2))
        bounded = p.nn.Linear(50, 50, chosen.TruncatedNormal(1, 3, 0.5, 1.25)).weight
        gains = [chosen.calculate_gain(name, 0.5) for name in ("leaky_relu", "selu", "conv2d", "tanh")]
        ends = [(each * 8).round() for each in (bounded.min(), bounded.max())]
        return [copying + 0, p.matmul(rotation, rotation, True), *ends, tensor(gains) + 0]

    assert_same(executor, script, atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_state_dictionaries(executor):
    found = []

    def script(p, tensor):
        nn, shared = p.nn, p.nn.Linear(3, 3)
        model = nn.LayerDict({"layers": nn.LayerList([shared, nn.PReLU()]), "pair": nn.Bilinear(3, 3, 2)})
        model["chain"] = nn.Sequential(shared, nn.Identity(), shared)
        model["gains"] = nn.ParameterList()
        model["gains"].add_parameter("0", model.create_parameter([2]))
        found.append([(path, each.name, list(each.shape)) for path, each in model.state_dict().items()])
        found.append([path for path, _ in model.named_parameters()])
        found.append(model.set_state_dict({"chain.2.bias": WEIGHTS, "other": WEIGHTS}))
        return [shared.bias + 0]

    run(paddle, paddle.static.Executor(paddle.CPUPlace()), script)
    run(oarlock, executor, script)
    assert found[3:] == found[:3]
