"""Convolution and pooling under Paddle 3.3, in its default mode (PIR), and under Oarlock."""

import inspect
import operator

import numpy as np
import pytest

import oarlock
from support.parity import assert_same, paddle, with_gradient

RANDOM = np.random.default_rng(0)
# Multiples of a quarter: sums are exact in any order, and windows have ties.
IMAGES = (RANDOM.integers(-4, 5, (2, 4, 7, 6)) / 4).astype(np.float32)


def in_format(options):
    return IMAGES.transpose(0, 2, 3, 1).copy() if options.get("data_format") == "NHWC" else IMAGES


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": 2, "padding": 1},
        {"stride": (1, 3), "padding": (2, 0), "dilation": (2, 1)},
        {"padding": [0, 1, 2, 3], "groups": 2},
        {"padding": [[0, 0], [0, 0], [1, 0], [0, 2]]},
        {"padding": [[0, 0], [1, 0], [0, 2], [0, 0]], "data_format": "NHWC"},
        {"stride": 2, "padding": "same"},
        {"padding": "SAME", "groups": 4},
        {"stride": 3, "padding": "VALID"},
    ],
    ids=str,
)
def test_conv2d(executor, options):
    weight = np.random.default_rng(1).integers(-4, 5, (4, 4 // options.get("groups", 1), 3, 2)) / 4

    def script(p, tensor):
        inputs = [tensor(in_format(options)), tensor(weight, "float32"), tensor([1, -2, 0.5, 3], "float32")]
        result = p.nn.functional.conv2d(*inputs, **options)
        return [result, *p.static.gradients(result * result, inputs)]

    assert_same(executor, script)


POOLINGS = [
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (2, 3), "stride": 2, "ceil_mode": True},
    {"kernel_size": 3, "stride": (1, 2), "padding": [1, 0, 0, 2]},
    {"kernel_size": 3, "stride": 2, "padding": "SAME", "data_format": "NHWC"},
]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, options) for name in ("max_pool2d", "avg_pool2d") for options in POOLINGS),
        ("avg_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1, "exclusive": False, "ceil_mode": True}),
        ("avg_pool2d", {"kernel_size": 2, "divisor_override": 3}),
    ],
    ids=str,
)
def test_pooling(executor, name, options):
    pool = operator.attrgetter(f"nn.functional.{name}")
    assert_same(executor, with_gradient(lambda p, x, _: pool(p)(x, **options), in_format(options)))


def test_layers_train_alike(executor):
    weight = RANDOM.normal(0, 0.2, (3, 4, 2, 2)).astype(np.float32)

    def script(p, tensor):
        convolution = p.nn.Conv2D(4, 3, 2, padding=1, weight_attr=p.nn.initializer.Assign(weight))
        layers = [convolution, p.nn.MaxPool2D(2), p.nn.AvgPool2D(2, 1), p.nn.Flatten()]
        features = p.nn.Sequential(*layers)(tensor(IMAGES))
        p.optimizer.SGD(0.1).minimize((features * features).mean())
        return [features]

    assert_same(executor, script, steps=3)


def test_generated_names():
    def names(p):
        with p.static.program_guard(p.static.Program(), p.static.Program()), p.utils.unique_name.guard():
            layers = [p.nn.Conv2D(2, 2, 1), p.nn.Conv2D(2, 2, 1, groups=2)]
            others = [p.nn.MaxPool2D(2), p.nn.AvgPool2D(2), p.nn.Flatten()]
            return [each.name for layer in layers for each in layer.parameters()] + [
                each.full_name() for each in others
            ]

    assert names(oarlock) == names(paddle)


@pytest.mark.parametrize(
    "path",
    [
        *(f"nn.functional.{name}" for name in ("conv2d", "max_pool2d", "avg_pool2d")),
        *(f"nn.{name}.__init__" for name in ("Conv2D", "MaxPool2D", "AvgPool2D", "Flatten")),
        "static.nn.conv2d",
    ],
)
def test_signatures(path):
    ours, theirs = (
        inspect.signature(operator.attrgetter(path)(p)).parameters.values() for p in (oarlock, paddle)
    )
    describe = operator.attrgetter("name", "kind", "default")
    assert list(map(describe, ours)) == list(map(describe, theirs))
