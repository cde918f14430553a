"""The same scripts under Paddle 3.3, in its default mode (PIR), and under Oarlock."""

import functools
import inspect

import numpy as np
import pytest

import oarlock
from support.parity import assert_same, paddle, with_gradient

RANDOM = np.random.default_rng(0)
MATRIX = RANDOM.normal(size=(4, 3)).astype(np.float32)
KINKS = np.float32([-2.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, 2.5])
LABELS = np.array([2, 0, 1, 1])
SOFT_LABELS = RANDOM.dirichlet(np.ones(3), 4).astype(np.float32)
WEIGHTS = np.float32([0.5, 2, 3])


@pytest.mark.parametrize(
    "name",
    [
        "abs",
        "ceil",
        "cos",
        "erf",
        "exp",
        "expm1",
        "floor",
        "neg",
        "round",
        "sign",
        "sin",
        "square",
        "tan",
        "tanh",
    ],
)
def test_unary_functions_at_kinks_and_halves(executor, name):
    assert_same(executor, with_gradient(lambda p, x, _: getattr(p, name)(x) + x, KINKS))


@pytest.mark.parametrize("name", ["log", "log1p", "log2", "log10", "reciprocal", "rsqrt", "sqrt"])
def test_unary_functions_of_positive_numbers(executor, name):
    assert_same(executor, with_gradient(lambda p, x, _: getattr(p, name)(x), np.abs(MATRIX)))


AT_TIES = {
    "relu": lambda p, x, tensor: p.nn.functional.relu(x),
    "clip": lambda p, x, tensor: p.clip(x, -1, 1.5),
    "maximum": lambda p, x, tensor: p.maximum(x, tensor(KINKS[::-1])),
    "minimum": lambda p, x, tensor: p.minimum(tensor(0.5, "float32"), x),
    "max": lambda p, x, tensor: p.max(x),
    "min": lambda p, x, tensor: p.min(-x, 0),
    "where": lambda p, x, tensor: p.where(x > 0, x, x * 3),
    "power": lambda p, x, tensor: x**3 + 2**x,
    "remainder": lambda p, x, tensor: x % tensor(np.full(9, -1.5), "float32"),
}


@pytest.mark.parametrize("name", AT_TIES)
def test_gradients_at_ties(executor, name):
    assert_same(executor, with_gradient(AT_TIES[name], KINKS))


ON_A_MATRIX = {
    "gelu": lambda p, x, tensor: p.nn.functional.gelu(x),
    "approximate gelu": lambda p, x, tensor: p.nn.functional.gelu(x, True),
    "sigmoid": lambda p, x, tensor: p.nn.functional.sigmoid(x),
    "softmax": lambda p, x, tensor: p.nn.functional.softmax(x, 0),
    "log_softmax": lambda p, x, tensor: p.nn.functional.log_softmax(x),
    "mse_loss": lambda p, x, tensor: p.nn.functional.mse_loss(x, tensor(SOFT_LABELS)),
    "scale": lambda p, x, tensor: p.scale(x, 2.0, 1.0, False),
    "matmul": lambda p, x, tensor: p.matmul(x, x, True),
    "sum of no axes": lambda p, x, tensor: p.sum(x, []),
    "mean": lambda p, x, tensor: p.mean(x, -1, True),
    "reshape": lambda p, x, tensor: p.reshape(x, [0, -1, 1]),
    "squeeze": lambda p, x, tensor: p.squeeze(p.unsqueeze(x, [0, 2]), [0, 1]),
    "flatten": lambda p, x, tensor: p.flatten(p.expand(x, [2, -1, -1]), 1),
    "slice": lambda p, x, tensor: p.slice(x, [0, 1], [-3, 0], [9, 2]),
    "gather": lambda p, x, tensor: p.gather(x, tensor(LABELS), 1),
    "index_add": lambda p, x, tensor: p.index_add(x, tensor(LABELS), 0, x * 2),
    "stack": lambda p, x, tensor: p.stack([x, p.concat([x[1:], x[:1]])], -1),
}


@pytest.mark.parametrize("name", ON_A_MATRIX)
def test_values_and_gradients(executor, name):
    assert_same(executor, with_gradient(ON_A_MATRIX[name], MATRIX))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (LABELS, {}),
        (LABELS[:, None], {"ignore_index": 1}),
        (LABELS, {"label_smoothing": 0.2}),
        (SOFT_LABELS, {"soft_label": True}),
    ],
    ids=["hard", "ignored", "smoothed", "soft"],
)
def test_cross_entropy(executor, labels, options, weighted, reduction):
    def loss(p, x, tensor):
        label, weight = tensor(labels), tensor(WEIGHTS) if weighted else None
        return p.nn.functional.cross_entropy(x, label, weight, reduction=reduction, **options)

    assert_same(executor, with_gradient(loss, MATRIX))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
def test_promotion_with_numbers_and_0d_tensors(executor, dtype):
    def script(p, tensor):
        x = tensor([1, 2, 7], dtype)
        scalars = [tensor(2, other) for other in ("int32", "int64", "float32", "float64")]
        with_numbers = [x + 2, x * 0.5, 3 - x, x / 2, x / x, x // 2, x % 2, x**2, x**0.5, x > 1.5]
        return [*with_numbers, *(x + each for each in scalars), *(x[0] * each for each in scalars)]

    assert_same(executor, script)


def test_result_dtypes(executor):
    def script(p, tensor):
        x, whole = tensor(MATRIX), tensor([1, 2, -3], "int32")
        return [
            x + tensor(MATRIX, "float64"),
            *(p.sum(whole), p.sum(x > 0), p.sum(whole, dtype="int32"), p.max(whole), p.any(x > 0, 1)),
            *(p.argmax(x), p.argmax(x, keepdim=True), p.argmin(x, 0, dtype="int32")),
            *(p.shape(x), p.numel(x), p.cast(x * 3, "int32"), p.scale(whole, 2, 1), p.clip(whole, 0.5, 1.5)),
            *(p.full([2], 1), p.full([2], True), p.zeros_like(whole), p.full_like(x, 2, "int64")),
            *(p.to_tensor(1), p.to_tensor([1.5]), p.to_tensor(np.ones(2)), p.assign(1), p.assign([1.5])),
            *(
                p.where(x > 0, 1.0, 0.0),
                p.where(x > 0, 1, 0),
                p.exp(whole),
                whole // tensor([-2, 1, 2], "int32"),
            ),
            p.metric.accuracy(x, tensor(LABELS[:, None]), 2),
        ]

    assert_same(executor, script)


def test_parameter_names():
    def names(p):
        class GatedMLPBlock(p.nn.Layer):
            def __init__(self):
                super().__init__()
                self.body = p.nn.Sequential(p.nn.Linear(3, 2), p.nn.ReLU(), p.nn.Linear(2, 3, "own", False))
                self.gate = self.create_parameter([3])
                self.shift = self.create_parameter([3], is_bias=True)

        main = p.static.Program()
        with p.static.program_guard(main, p.static.Program()), p.utils.unique_name.guard():
            x = p.static.data("x", [None, 3])
            paths = [(path, each.name) for path, each in GatedMLPBlock().named_parameters()]
            p.static.nn.fc([x, x], 2, name="head")
        return paths, sorted((each.name, list(each.shape)) for each in main.global_block().all_parameters())

    assert names(oarlock) == names(paddle)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"weight_decay": 0.1}),
        ("Momentum", {}),
        ("Momentum", {"use_nesterov": True, "weight_decay": 0.1}),
        ("Adam", {}),
        ("Adam", {"beta1": 0.5, "epsilon": 0.01, "weight_decay": 0.1}),
    ],
)
def test_loss_curves(executor, name, options):
    def script(p, tensor):
        first = p.ParamAttr(initializer=p.nn.initializer.Assign(MATRIX.T.copy()))
        second = p.ParamAttr(initializer=p.nn.initializer.Assign(SOFT_LABELS), learning_rate=0.5)
        model = p.nn.Sequential(p.nn.Linear(3, 4, first), p.nn.Tanh(), p.nn.Linear(4, 3, second))
        loss = p.nn.functional.cross_entropy(model(tensor(MATRIX)), tensor(LABELS))
        getattr(p.optimizer, name)(0.05, **options).minimize(loss)
        return [loss]

    assert_same(executor, script, steps=12)


def public_callables(module, path=()):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from public_callables(member, (*path, name))
        elif callable(member):
            yield (*path, name), member


def names_and_defaults(parameters):
    # `name` and `out` trade places from one of Paddle's functions to the next.
    kept = (each for each in parameters if each.name not in ("name", "out"))
    # Where Paddle's default is a list, ours is one that no call can change.
    return [
        (each.name, tuple(each.default) if isinstance(each.default, list) else each.default) for each in kept
    ]


def test_arguments_have_paddles_names_order_and_defaults():
    """Paddle may take more arguments after ours, and we may spell out what it collects in `**options`."""
    different, compared = [], 0
    for path, ours in public_callables(oarlock):
        if path[0] == "ops":  # Paddle's module of that name answers to anything, and is unrelated.
            continue
        try:
            theirs = inspect.signature(functools.reduce(getattr, path, paddle)).parameters.values()
        except (AttributeError, TypeError, ValueError):  # In Paddle it is missing, a module, or in C++.
            continue
        compared += 1
        named = (each for each in theirs if each.kind != each.VAR_KEYWORD)
        columns = map(names_and_defaults, (inspect.signature(ours).parameters.values(), named))
        if any(first != second for first, second in zip(*columns, strict=False)):
            different.append(".".join(path))
    assert compared > 150
    assert set(different) == {
        *("Tensor", "static.Operator", "static.Parameter", "static.Variable"),  # Users construct none.
        "disable_static",  # It refuses, whatever it is given.
        "distributed.fleet.distributed_optimizer",  # Paddle's is hidden behind `*args`.
        "onnx.export",  # Paddle exports a dynamic-graph layer.
        # Paddle's default dtype is a member of its own enumeration.
        *("static.amp.cast_model_to_fp16", "static.amp.cast_parameters_to_fp16"),
        "static.amp.decorate",  # It has two signatures, which test_amp_parity.py compares.
        "static.load_inference_model",  # Paddle requires the executor that we do not need.
    }
