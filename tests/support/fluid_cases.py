"""Calls of `fluid.layers`, each with what NumPy gives for it in float64, in fluid's shapes.

A call gets `fluid`, and a function that feeds an array, with sequence lengths if those are given. This
file needs only NumPy, and Python 3.7, so the same calls can be made of a Paddle that still has fluid.
"""

import math

import numpy as np

_random = np.random.RandomState(0)


def _normal(*shape):
    return _random.normal(size=shape).astype("float32").astype("float64")


X, Y, CUBE, IMAGES = _normal(3, 4) * 2, _normal(3, 4), _normal(2, 3, 4), _normal(2, 4, 5, 6)
ROWS, WEIGHT, TABLE = _normal(6, 2), _normal(12, 5), _normal(7, 3)
LENGTHS, SEQUENCES = [2, 1, 3], np.split(ROWS, [2, 3])
POSITIVE, CHANCES = abs(X) + 0.5, np.exp(Y) / np.exp(Y).sum(1, keepdims=True)
LABELS, SIGNED = np.array([[1], [3], [0]], "int64"), np.array([7, -7, 6, -6, 1], "int64")
BITS = np.array([[0, 1, 1, 0], [1, -1, 0, 0], [1, 1, -1, 0]], "float64")
HALVES = np.array([-2.5, -0.5, 0.49, 0.5, 1.5, 2.5])
PICKED = np.take_along_axis(CHANCES, LABELS, 1)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _one(value):
    return np.reshape(value, [1])


def _pooled(images, size, stride, reduce):
    windows = np.lib.stride_tricks.sliding_window_view(images, (size, size), (2, 3))
    return reduce(windows[:, :, ::stride, ::stride], axis=(4, 5))


def _window_rows(sequence, first, width):
    padded = np.pad(sequence, [(width, width), (0, 0)])
    return [padded[width + row + first :][:width].ravel() for row in range(len(sequence))]


def _normalized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def _holding(f, values):
    return f.ParamAttr(initializer=f.initializer.NumpyArrayInitializer(values.astype("float32")))


def _counted(f, t):
    correct, total = f.layers.create_tensor("int32"), f.layers.create_tensor("int32")
    return [f.layers.accuracy(t(X), t(LABELS), 2, correct, total), correct, total]


def _doubled_thrice(f, t):
    count, limit = f.layers.zeros([1], "int64"), f.layers.fill_constant([1], "int64", 3.0)
    return f.layers.while_loop(
        lambda i, x: f.layers.less_than(i, limit),
        lambda i, x: [f.layers.increment(i), x * 2],
        [count, f.layers.assign(t(X))],
    )


def _switched(f, x):
    result = f.layers.zeros([1], "float32")
    with f.layers.Switch() as switch:
        for limit in (1, 2):
            with switch.case(x < limit):
                f.layers.assign(x * limit, result)
        with switch.default():
            f.layers.fill_constant([1], "float32", -1, out=result)
    return result


_HITS = (np.argsort(-X)[:, :2] == LABELS).sum()
_LOGISTIC = np.where(BITS == -1, 0, np.log1p(np.exp(X)) - X * BITS)
_ERRORS = (X - Y) * POSITIVE
_NEIGHBOURS = sum(np.pad(IMAGES**2, [(0, 0), (1, 1), (0, 0), (0, 0)])[:, i : i + 4] for i in range(3))

# Functions of one tensor: the arguments after it, and the result for X.
UNARY = {
    "abs": ((), abs(X)),
    **{name: ((), getattr(np, name)(X)) for name in ("ceil", "cosh", "floor", "sin", "sinh", "square")},
    "atan": ((), np.arctan(X)),
    "cast": (("int32",), X.astype("int32")),
    "sigmoid": ((), _sigmoid(X)),
    "softsign": ((), X / (1 + abs(X))),
    "stanh": ((), 1.7159 * np.tanh(0.67 * X)),
    "zeros_like": ((), X * 0),
    "brelu": ((-1.0, 2.0), X.clip(-1, 2)),
    "clip": ((-1.0, 0.5), X.clip(-1, 0.5)),
    "clip_by_norm": ((2.0,), X * 2 / np.linalg.norm(X)),
    "cumsum": ((), X.cumsum(-1)),
    "elu": ((), np.where(X > 0, X, np.expm1(X))),
    "gelu": ((), X * (1 + np.vectorize(math.erf)(X / 2**0.5)) / 2),
    "hard_shrink": ((), np.where(abs(X) > 0.5, X, 0)),
    "hard_sigmoid": ((), (X * 0.2 + 0.5).clip(0, 1)),
    "hard_swish": ((5.0, 4.0, 2.0), X * (X + 2).clip(0, 5) / 4),
    "has_inf": ((), _one(False)),
    "has_nan": ((), _one(False)),
    "is_empty": ((), _one(False)),
    "isfinite": ((), _one(True)),
    "l2_normalize": ((0, 0.1), X / np.sqrt((X**2).sum(0) + 0.1)),
    "leaky_relu": ((), np.where(X > 0, X, X * 0.02)),
    "logsigmoid": ((), np.log(_sigmoid(X))),
    "mean": ((), _one(X.mean())),
    "ones_like": ((), X * 0 + 1),
    "pad": (([0, 1, 2, 0], 9.0), np.pad(X, [(0, 1), (2, 0)], constant_values=9)),
    "pow": ((2.0,), X**2),
    "reduce_max": (([0, 1],), _one(X.max())),
    "reduce_mean": ((None, True), X.mean(keepdims=True)),
    "reduce_min": ((-1, True), X.min(1, keepdims=True)),
    "reduce_prod": ((0,), X.prod(0)),
    "reduce_sum": (([],), _one(X.sum())),
    "relu6": ((3.0,), X.clip(0, 3)),
    "reshape": (([0, -1, 2], None, "relu"), X.reshape(3, 2, 2).clip(0)),
    "reverse": ((1,), X[:, ::-1]),
    "scale": ((2.0, 1.0, False, "leaky_relu"), np.where(X > -1, 1, 0.02) * (X + 1) * 2),
    "selu": ((None, 1.5), 1.0507009873554805 * np.where(X > 0, X, 1.5 * np.expm1(X))),
    "shape": ((), np.array([3, 4], "int32")),
    "size": ((), np.array([12], "int64")),
    "slice": (([1], [1], [100]), X[:, 1:]),
    "soft_relu": ((2.0,), np.log1p(np.exp(X.clip(-2, 2)))),
    "softmax": ((False, None, 0), _softmax(X, 0)),
    "softplus": ((), np.log1p(np.exp(X))),
    "softshrink": ((), np.sign(X) * (abs(X) - 0.5).clip(0)),
    "split": ((2,), np.split(X, 2, 1)),
    "strided_slice": (([1], [0], [4], [2]), X[:, ::2]),
    "swish": ((2.0,), X * _sigmoid(2 * X)),
    "tanh_shrink": ((), X - np.tanh(X)),
    "thresholded_relu": ((), np.where(X > 1, X, 0)),
    "topk": ((2,), [-np.sort(-X)[:, :2], np.argsort(-X)[:, :2]]),
    "transpose": (([1, 0],), X.T),
    "unsqueeze": (([0, 2],), X[None, :, None]),
    "argmax": ((), X.argmax(0)),
    "argmin": ((1,), X.argmin(1)),
    "argsort": ((0, True), [-np.sort(-X, 0), np.argsort(-X, 0)]),
    "expand": (([2, 1],), np.tile(X, [2, 1])),
}
BINARY = {
    "elementwise_add": POSITIVE + Y,
    "elementwise_sub": POSITIVE - Y,
    "elementwise_mul": POSITIVE * Y,
    "elementwise_div": POSITIVE / Y,
    "elementwise_max": np.maximum(POSITIVE, Y),
    "elementwise_min": np.minimum(POSITIVE, Y),
    "elementwise_pow": POSITIVE**Y,
    "less_than": POSITIVE < Y,
    "greater_equal": POSITIVE >= Y,
    "square_error_cost": (POSITIVE - Y) ** 2,
    "mse_loss": _one(((POSITIVE - Y) ** 2).mean()),
}

# fmt: off
CASES = {
    "add from an axis": (
        lambda f, t: f.layers.elementwise_add(t(CUBE), t(X[:, 0]), axis=1, act="tanh"),
        np.tanh(CUBE + X[:, :1]),
    ),
    "multiply by a column that sticks out": (
        lambda f, t: f.layers.elementwise_mul(t(X), t(Y[0, :, None]), axis=1), X * Y[0],
    ),
    "subtract the larger": (
        lambda f, t: f.layers.elementwise_sub(t(X[:, 0]), t(Y), axis=0), X[:, :1] - Y,
    ),
    "divide integers": (
        lambda f, t: f.layers.elementwise_div(t(SIGNED), t(SIGNED * 0 + 2)), np.array([3, -3, 3, -3, 0]),
    ),
    "remainder": (lambda f, t: f.layers.elementwise_mod(t(SIGNED), t(SIGNED * 0 + 4)), SIGNED % 4),
    "sum of int32": (lambda f, t: f.layers.reduce_sum(t(SIGNED.astype("int32"))), np.array([1], "int32")),
    "any": (lambda f, t: f.layers.reduce_any(t(X > 3), dim=1), (X > 3).any(1)),
    "sums": (lambda f, t: f.layers.sums([t(X), t(Y)]), X + Y),
    "round": (lambda f, t: f.layers.round(t(HALVES)), np.array([-3.0, -1, 0, 1, 2, 3])),
    "cumsum backwards": (
        lambda f, t: f.layers.cumsum(t(X), 0, True, True), X[::-1].cumsum(0)[::-1] - X,
    ),
    "matmul": (lambda f, t: f.layers.matmul(t(CUBE), t(Y), transpose_y=True, alpha=0.5), CUBE @ Y.T / 2),
    "matmul of vectors": (lambda f, t: f.layers.matmul(t(X[0]), t(Y[0])), _one(X[0] @ Y[0])),
    "outer matmul": (lambda f, t: f.layers.matmul(t(X[0]), t(Y[0]), True, True), np.outer(X[0], Y[0])),
    "mul": (lambda f, t: f.layers.mul(t(CUBE), t(WEIGHT)), CUBE.reshape(2, 12) @ WEIGHT),
    "mul of more axes": (
        lambda f, t: f.layers.mul(t(CUBE), t(IMAGES[0]), 2, 1), np.tensordot(CUBE, IMAGES[0], 1),
    ),
    "cos_sim": (
        lambda f, t: f.layers.cos_sim(t(X), t(Y[:1])),
        X @ Y[:1].T / np.linalg.norm(X, axis=1, keepdims=True) / np.linalg.norm(Y[0]),
    ),
    "flatten": (lambda f, t: f.layers.flatten(t(IMAGES), 2), IMAGES.reshape(8, 30)),
    "flatten all": (lambda f, t: f.layers.flatten(t(CUBE), 0), CUBE.reshape(1, 24)),
    "squeeze": (lambda f, t: f.layers.squeeze(t(LABELS * 1.0), []), LABELS[:, 0] * 1.0),
    "concat": (lambda f, t: f.layers.concat(input=[t(X), t(Y)], axis=1), np.hstack([X, Y])),
    "stack": (lambda f, t: f.layers.stack([t(X), t(Y)], 1), np.stack([X, Y], 1)),
    "unstack": (lambda f, t: f.layers.unstack(t(X), 1), list(X.T)),
    "expand_as": (lambda f, t: f.layers.expand_as(t(X[:1, :2]), t(Y)), np.tile(X[:1, :2], [3, 2])),
    "gather": (lambda f, t: f.layers.gather(t(TABLE), t(LABELS)), TABLE[LABELS[:, 0]]),
    "gather_nd": (lambda f, t: f.layers.gather_nd(t(X), t(np.array([[2, 1]]))), X[2, 1:2]),
    "scatter": (
        lambda f, t: f.layers.scatter(t(X), t(np.array([2])), t(Y[:1])), np.vstack([X[:2], Y[:1]]),
    ),
    "where": (lambda f, t: f.layers.where(t(X > 0)), np.argwhere(X > 0)),
    "fill_constant": (lambda f, t: f.layers.fill_constant([2, 1], "int64", 2.5), np.full([2, 1], 2)),
    "batch size like": (
        lambda f, t: f.layers.fill_constant_batch_size_like(t(CUBE), [5, -1], "float32", 1.5, 0, 1),
        np.full([5, 2], 1.5),
    ),
    "batch size like sequences": (
        lambda f, t: f.layers.fill_constant_batch_size_like(t(ROWS, LENGTHS), [-1, 2], "float32", 1.0),
        np.ones([3, 2]),
    ),
    "range": (lambda f, t: f.layers.range(1, 8, 3, "int32"), np.array([1, 4, 7], "int32")),
    "eye": (lambda f, t: f.layers.eye(2, 3, [2]), np.stack([np.eye(2, 3)] * 2)),
    "diag": (lambda f, t: f.layers.diag(t(X[0])), np.diag(X[0])),
    "one_hot": (lambda f, t: f.layers.one_hot(t(LABELS), 4), np.eye(4)[LABELS[:, 0]]),
    "one_hot out of range": (lambda f, t: f.one_hot(t(LABELS), 2, True), np.eye(4)[LABELS][..., :2]),
    "embedding": (
        lambda f, t: f.layers.embedding(t(LABELS), [7, 3], padding_idx=3, param_attr=_holding(f, TABLE)),
        TABLE[LABELS[:, 0]] * (LABELS != 3),
    ),
    "embedding that keeps the axis": (
        lambda f, t: f.embedding(t(LABELS), [7, 3], param_attr=_holding(f, TABLE)), TABLE[LABELS],
    ),
    "embedding of sequences": (
        lambda f, t: f.layers.sequence_pool(
            f.layers.embedding(t(LABELS, [2, 1]), [7, 3], param_attr=_holding(f, TABLE)), "sum"
        ),
        np.array([TABLE[1] + TABLE[3], TABLE[0]]),
    ),
    "fc": (
        lambda f, t: f.layers.fc(t(CUBE), 5, param_attr=_holding(f, WEIGHT), act="hard_sigmoid"),
        (CUBE.reshape(2, 12) @ WEIGHT * 0.2 + 0.5).clip(0, 1),
    ),
    "dropout in a test": (lambda f, t: f.layers.dropout(t(X), 0.25, is_test=True), X * 0.75),
    "upscaling dropout in a test": (
        lambda f, t: f.layers.dropout(t(X), 0.25, True, dropout_implementation="upscale_in_train"), X,
    ),
    "batch_norm": (
        lambda f, t: f.layers.batch_norm(t(IMAGES), act="leaky_relu"),
        np.maximum(*[_normalized(IMAGES, (0, 2, 3)) * slope for slope in (1, 0.02)]),
    ),
    "layer_norm": (lambda f, t: f.layers.layer_norm(t(CUBE)), _normalized(CUBE, (1, 2))),
    "instance_norm": (lambda f, t: f.layers.instance_norm(t(IMAGES)), _normalized(IMAGES, (2, 3))),
    "prelu": (lambda f, t: f.layers.prelu(t(IMAGES), "channel"), np.maximum(IMAGES, IMAGES / 4)),
    "conv2d": (
        lambda f, t: f.layers.conv2d(t(IMAGES), 3, 1, param_attr=_holding(f, X[..., None, None])),
        np.einsum("nchw,oc->nohw", IMAGES, X),
    ),
    "max pool": (lambda f, t: f.layers.pool2d(t(IMAGES), 2), _pooled(IMAGES, 2, 1, np.max)),
    "average pool": (lambda f, t: f.layers.pool2d(t(IMAGES), 3, "avg", 2), _pooled(IMAGES, 3, 2, np.mean)),
    "global pool": (
        lambda f, t: f.layers.pool2d(t(IMAGES), 7, "avg", global_pooling=True, data_format="NHWC"),
        IMAGES.mean((1, 2), keepdims=True),
    ),
    "adaptive pool": (
        lambda f, t: f.layers.adaptive_pool2d(t(IMAGES), [5, 2]), IMAGES.reshape(2, 4, 5, 2, 3).max(4),
    ),
    "lrn": (lambda f, t: f.layers.lrn(t(IMAGES), 3, 2.0, 0.1), IMAGES / (2 + 0.1 * _NEIGHBOURS) ** 0.75),
    "affine_channel": (
        lambda f, t: f.layers.affine_channel(t(IMAGES), t(X[0]), t(Y[0])),
        IMAGES * X[0, :, None, None] + Y[0, :, None, None],
    ),
    "shuffle_channel": (lambda f, t: f.layers.shuffle_channel(t(IMAGES), 2), IMAGES[:, [0, 2, 1, 3]]),
    "pad2d": (
        lambda f, t: f.layers.pad2d(t(IMAGES), [1, 0, 0, 2], "edge"),
        np.pad(IMAGES, [(0, 0), (0, 0), (1, 0), (0, 2)], "edge"),
    ),
    "resize_nearest": (
        lambda f, t: f.layers.resize_nearest(t(IMAGES), [9, 3]),
        IMAGES[:, :, [0, 1, 1, 2, 2, 3, 3, 4, 4]][..., [0, 3, 5]],
    ),
    "resize_nearest by a scale": (
        lambda f, t: f.layers.resize_nearest(t(IMAGES), scale=2.0, align_corners=False),
        IMAGES.repeat(2, 2).repeat(2, 3),
    ),
    "resize_bilinear": (
        lambda f, t: f.layers.resize_bilinear(t(IMAGES), [3, 3]),
        (IMAGES[:, :, ::2][..., [0, 2, 5]] + IMAGES[:, :, ::2][..., [0, 3, 5]]) / 2,
    ),
    "cross_entropy": (
        lambda f, t: f.layers.cross_entropy(t(CHANCES), t(LABELS), ignore_index=3),
        -np.log(PICKED) * (LABELS != 3),
    ),
    "cross_entropy of flat labels": (
        lambda f, t: f.layers.cross_entropy(t(CHANCES), t(LABELS[:, 0])), -np.log(PICKED[:, 0]),
    ),
    "soft cross_entropy": (
        lambda f, t: f.layers.cross_entropy(t(CHANCES), t(_softmax(X, 1)), True),
        -(np.log(CHANCES) * _softmax(X, 1)).sum(1, keepdims=True),
    ),
    "softmax_with_cross_entropy": (
        lambda f, t: f.layers.softmax_with_cross_entropy(t(Y), t(LABELS), return_softmax=True),
        [-np.log(PICKED), CHANCES],
    ),
    "sigmoid_cross_entropy_with_logits": (
        lambda f, t: f.layers.sigmoid_cross_entropy_with_logits(t(X), t(BITS), -1, normalize=True),
        _LOGISTIC / 10,
    ),
    "log_loss": (
        lambda f, t: f.layers.log_loss(t(PICKED), t(BITS[:, :1])),
        -np.log(np.where(BITS[:, :1] == 1, PICKED, 1 - PICKED) + 1e-4),
    ),
    "huber_loss": (
        lambda f, t: f.layers.huber_loss(t(X[:, :1]), t(Y[:, :1]), 2.0),
        np.where(abs(X - Y) < 2, (X - Y) ** 2 / 2, 2 * (abs(X - Y) - 1))[:, :1],
    ),
    "smooth_l1": (
        lambda f, t: f.layers.smooth_l1(t(X), t(Y), t(POSITIVE), t(CHANCES), 0.5),
        (np.where(abs(_ERRORS) < 4, _ERRORS**2 / 8, abs(_ERRORS) - 2) * CHANCES).sum(1, keepdims=True),
    ),
    "kldiv_loss": (
        lambda f, t: f.layers.kldiv_loss(t(X), t(CHANCES), "batchmean"),
        _one((CHANCES * (np.log(CHANCES) - X)).sum() / 3),
    ),
    "rank_loss": (
        lambda f, t: f.layers.rank_loss(t(BITS[:, :1]), t(X[:, :1]), t(Y[:, :1])),
        (np.log1p(np.exp(X - Y)) - BITS * (X - Y))[:, :1],
    ),
    "margin_rank_loss": (
        lambda f, t: f.layers.margin_rank_loss(t(BITS[:, 1:2]), t(X[:, :1]), t(Y[:, :1])),
        (0.1 - BITS[:, 1:2] * (X - Y)[:, :1]).clip(0),
    ),
    "label_smooth": (lambda f, t: f.layers.label_smooth(t(CHANCES)), CHANCES * 0.9 + 0.025),
    "accuracy": (_counted, [_one(_HITS / 3), np.array([_HITS], "int32"), np.array([3], "int32")]),
    "while_loop": (_doubled_thrice, [np.array([3]), X * 8]),
    "cond": (
        lambda f, t: f.layers.cond(f.layers.mean(t(X)) > 100, lambda: f.layers.zeros([2], "float32"),
                                   lambda: f.layers.ones([2], "float32")),
        np.ones(2),
    ),
    "sequence_conv": (
        lambda f, t: f.layers.sequence_conv(t(ROWS, LENGTHS), 5, 4, param_attr=_holding(f, WEIGHT[:8])),
        np.vstack([_window_rows(each, -2, 4) for each in SEQUENCES]) @ WEIGHT[:8],
    ),
    "sequence_conv_pool": (
        lambda f, t: f.nets.sequence_conv_pool(t(ROWS, LENGTHS), 5, 3, _holding(f, WEIGHT[:6])),
        _sigmoid(np.array([(np.array(_window_rows(each, -1, 3)) @ WEIGHT[:6]).max(0) for each in SEQUENCES])),
    ),
    "joining sizes": (
        lambda f, t: [join([f.layers.shape(t(X))[i] for i in (1, 0)])
                      for join in (f.layers.concat, f.layers.stack)],
        [np.int32([4, 3]), np.int32([[4], [3]])],
    ),
    "sequence steps": (
        lambda f, t: [f.layers.sequence_first_step(t(ROWS, LENGTHS)),
                      f.layers.sequence_last_step(t(ROWS, LENGTHS))],
        [ROWS[[0, 2, 3]], ROWS[[1, 2, 5]]],
    ),
    "sequence_mask": (
        lambda f, t: f.layers.sequence_mask(t(LABELS[:, 0])), (np.arange(3) < LABELS).astype("int64"),
    ),
    "inverse sines": (
        lambda f, t: [f.layers.acos(t(CHANCES)), f.layers.asin(t(CHANCES))],
        [np.arccos(CHANCES), np.arcsin(CHANCES)],
    ),
    "inverses": (
        lambda f, t: [f.layers.reciprocal(t(POSITIVE)), f.layers.rsqrt(t(POSITIVE))],
        [1 / POSITIVE, POSITIVE**-0.5],
    ),
    "comparisons with ties": (
        lambda f, t: [compare(t(BITS), t(BITS[::-1].copy())) for compare in (
            f.layers.equal, f.layers.not_equal, f.layers.less_equal, f.layers.greater_than)],
        [compare(BITS, BITS[::-1]) for compare in (np.equal, np.not_equal, np.less_equal, np.greater)],
    ),
    "logic": (
        lambda f, t: [combine(t(X > 0), t(Y > 0)) for combine in (
            f.layers.logical_and, f.layers.logical_or, f.layers.logical_xor)]
        + [f.layers.logical_not(t(X > 0)), f.layers.reduce_all(t(BITS >= 0), 1)],
        [(X > 0) & (Y > 0), (X > 0) | (Y > 0), (X > 0) ^ (Y > 0), X <= 0, (BITS >= 0).all(1)],
    ),
    "elementwise_floordiv": (
        lambda f, t: f.layers.elementwise_floordiv(t(abs(SIGNED)), t(SIGNED * 0 + 2)), abs(SIGNED) // 2,
    ),
    "linspace": (lambda f, t: f.layers.linspace(1, 2, 5, "float32"), np.linspace(1, 2, 5)),
    "multiplex": (
        lambda f, t: f.layers.multiplex([t(X), t(Y)], t(np.int32([[1], [0], [1]]))),
        np.array([Y[0], X[1], Y[2]]),
    ),
    "scatter_nd": (
        lambda f, t: [f.layers.scatter_nd(t(LABELS // 2), t(Y), [3, 4]),
                      f.layers.scatter_nd_add(t(X), t(LABELS // 2), t(Y))],
        [start + np.array([Y[0] + Y[2], Y[1], Y[0] * 0]) for start in (0, X)],
    ),
    "shard_index": (lambda f, t: f.layers.shard_index(t(LABELS), 4, 2, 1), np.array([[-1], [1], [-1]])),
    "maxout": (lambda f, t: f.layers.maxout(t(IMAGES), 2), IMAGES.reshape(2, 2, 2, 5, 6).max(2)),
    "pixel_shuffle": (
        lambda f, t: f.layers.pixel_shuffle(t(IMAGES), 2),
        IMAGES.reshape(2, 2, 2, 5, 6).transpose(0, 3, 1, 4, 2).reshape(2, 1, 10, 12),
    ),
    "image_resize keeps the corners": (
        lambda f, t: f.layers.image_resize(t(IMAGES), [2, 2]), IMAGES[:, :, ::4, ::5],
    ),
    "conv2d_transpose": (
        lambda f, t: f.layers.conv2d_transpose(
            t(IMAGES), 1, filter_size=2, stride=2, param_attr=_holding(f, np.ones((4, 1, 2, 2)))),
        IMAGES.sum(1, keepdims=True).repeat(2, 2).repeat(2, 3),
    ),
    "group_norm": (
        lambda f, t: f.layers.group_norm(t(IMAGES), 2),
        _normalized(IMAGES.reshape(2, 2, -1), 2).reshape(IMAGES.shape),
    ),
    "case and switch_case": (
        lambda f, t: [f.layers.case([(t(_one(False)), lambda: f.layers.ones([1], "int64"))],
                                    lambda: f.layers.zeros([1], "int64")),
                      f.layers.switch_case(t(np.int32([3])), {3: lambda: f.layers.ones([1], "int64")},
                                           lambda: f.layers.zeros([1], "int64"))],
        [_one(0), _one(1)],
    ),
    "Switch": (
        lambda f, t: [_switched(f, t(_one(x))) for x in (0.5, 1.5, 2.5)], [_one(x) for x in (0.5, 3.0, -1.0)],
    ),
    "step counter": (lambda f, t: f.layers.autoincreased_step_counter(begin=3, step=2), _one(4)),
    "sequence_softmax": (
        lambda f, t: f.layers.sequence_softmax(t(ROWS[:, :1], LENGTHS)),
        np.vstack([_softmax(each[:, :1], 0) for each in SEQUENCES]),
    ),
    "sequence_expand": (lambda f, t: f.layers.sequence_expand(t(X), t(ROWS, LENGTHS)), X.repeat(LENGTHS, 0)),
    "sequence_reverse": (
        lambda f, t: f.layers.sequence_reverse(t(ROWS, LENGTHS)),
        np.vstack([each[::-1] for each in SEQUENCES]),
    ),
    "sequence_pad": (
        lambda f, t: f.layers.sequence_pad(t(ROWS, LENGTHS), f.layers.fill_constant([1], "float32", 9)),
        [np.array([np.pad(each, [(0, 3 - len(each)), (0, 0)], constant_values=9) for each in SEQUENCES]),
         np.array(LENGTHS)],
    ),
    "glu": (lambda f, t: f.nets.glu(t(X)), X[:, :2] * _sigmoid(X[:, 2:])),
}
# fmt: on
for _name, (_rest, _result) in UNARY.items():
    CASES[_name] = (lambda f, t, name=_name, rest=_rest: getattr(f.layers, name)(t(X), *rest), _result)
for _name, _result in BINARY.items():
    CASES[_name] = (lambda f, t, name=_name: getattr(f.layers, name)(t(POSITIVE), t(Y)), _result)


def build(fluid, call):
    """The call's results as a list, and the feed. Floats are fed as float32, with an open batch size."""
    feed = {}

    def fed(values, lengths=None):
        name, array = f"input{len(feed)}", values.astype("float32") if values.dtype.kind == "f" else values
        feed[name] = fluid.create_lod_tensor(array, [lengths], fluid.CPUPlace()) if lengths else array
        variable = fluid.data(name, [None, *array.shape[1:]], array.dtype.name, 1 if lengths else 0)
        variable.stop_gradient = array.dtype.kind != "f"
        return variable

    results = call(fluid, fed)
    return list(results) if isinstance(results, (list, tuple)) else [results], feed
