"""Exports models with Paddle, each with its inputs and Paddle's results: `paddle_zoo.py FOLDER NAME...`.

It runs in a process of its own, as it needs dynamic mode. FLAGS_enable_pir_api=0 makes it write `.pdmodel`.
A name is one of `SMALL`, or one of `paddle.vision.models` with an image size, as in "resnet18:32".
"""

import sys
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, "float32")


class Transformer(nn.Layer):
    inputs = (RANDOM.integers(0, 20, (2, 5)),)
    unknown_axes = 2

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(20, 8, padding_idx=3), nn.Embedding(16, 8)
        self.body, self.head = nn.Transformer(8, 2, 1, 1, 16, activation="gelu"), nn.Linear(8, 4)

    def forward(self, ids):
        length = paddle.shape(ids)[1]
        x = self.words(ids) + self.positions(paddle.arange(length, dtype="int64").unsqueeze(0))
        mask = paddle.triu(paddle.full([length, length], -1e4), 1)
        y = self.body(x, x, (ids == 1).astype("float32").unsqueeze([1, 2]) * -1e4, mask)
        return F.log_softmax(self.head(y[:, 0])), y.argmax(-1)


class Recommender(nn.Layer):
    inputs = (RANDOM.integers(0, 20, (3, 4)), floats(3, 5))

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 6, sparse=True)
        self.deep = nn.Sequential(
            nn.Linear(29, 8),
            nn.BatchNorm1D(8),
            nn.PReLU(8),
            nn.Dropout(0.3, mode="downscale_in_infer"),
            nn.Linear(8, 1),
        )

    def forward(self, ids, dense):
        rows = self.table(ids)
        pairs = 0.5 * (rows.sum(1).square() - (rows**2).sum(1)).mean(1, keepdim=True)
        score = F.sigmoid(pairs + self.deep(paddle.concat([rows.flatten(1), dense], 1)))
        return score, F.cosine_similarity(rows[:, 0], rows[:, -1]), F.normalize(dense), *paddle.topk(dense, 2)


class Mathematics(nn.Layer):
    inputs = (floats(3, 4), floats(3, 4))

    def forward(self, x, y):
        positive, ids = x.abs() + 0.5, (y * 3).astype("int64")
        return [
            *(
                f(x)
                for f in (F.relu6, F.hardswish, F.hardsigmoid, F.swish, F.silu, F.mish, F.selu, F.softplus)
            ),
            *(
                f(x)
                for f in (F.softsign, F.log_sigmoid, F.tanhshrink, F.hardtanh, F.hardshrink, F.softshrink)
            ),
            *(f(x, 0.3) for f in (F.elu, F.celu, F.leaky_relu, F.thresholded_relu)),
            *(f(x) for f in (paddle.exp, paddle.erf, paddle.sin, paddle.floor, paddle.round, paddle.sign)),
            *(f(positive) for f in (paddle.log, paddle.sqrt, paddle.rsqrt, paddle.reciprocal)),
            *(f(x, y) for f in (paddle.maximum, paddle.minimum, paddle.divide, paddle.remainder)),
            *(f(x, 1) for f in (paddle.max, paddle.min, paddle.prod, paddle.logsumexp, paddle.cumsum)),
            *(F.gelu(x, True), positive**y, ids // 2, ids % 3, ids * 2 + 1, paddle.clip(x, -0.5), x.sum()),
            *(paddle.where((x > y) & ~(x <= 0), x, y), (x < 0).any(1), (x >= -1).all(0), x.argmin()),
            *(paddle.scale(x, 2.0, 1.0, False), paddle.add_n([x, y, x]), paddle.matmul(x, y, True)),
            *(paddle.bmm(x[None], y.t()[None]), paddle.einsum("ij,kj->ik", x, y), paddle.dot(x, y)),
            *(x.argsort(descending=True), x.sort(), paddle.linalg.norm(x, 1, 1), x.isnan()),
        ]


class Movement(nn.Layer):
    inputs = (floats(2, 4, 6), RANDOM.integers(0, 4, (2, 3)))

    def forward(self, x, ids):
        batch, written = paddle.shape(x)[0], x.clone()
        written[:, 1:3] = 2.5
        written[:, 0, ::2] = x[:, 3, :3]
        return [
            *(x.reshape([batch * 2, -1]), x.transpose([2, 0, 1]), x[:, 1:-1, ::2], x[:, -1], x[:, ::-1]),
            *(
                *x.split([1, -1], 1),
                *x.chunk(2, 2),
                *x.unbind(1),
                *paddle.unstack(x, 1),
                paddle.stack([x, x], -1),
            ),
            *(x[:, :1].squeeze(1), x[:, :1].expand([batch, 3, -1]), x[:, :1].expand_as(x), x.tile([1, 2, 1])),
            *(x.gather(ids[0], 1), x.index_select(ids[0], 2), paddle.take_along_axis(x[:, 0], ids, 1)),
            *(paddle.gather_nd(x[0], ids[:, :2]), paddle.index_sample(x[:, 0], ids), F.one_hot(ids, 4)),
            *(x.flip([1]), x.roll(2, 2), paddle.tril(x), F.pad(x, [0, 0, 1, 0, 0, 2], value=1.5), written),
            *(
                paddle.zeros([batch + 1, 2]),
                paddle.full_like(x, 2),
                x.numel(),
                x + paddle.to_tensor([0.5] * 6),
            ),
            *(paddle.arange(1, batch * 2, 2), *paddle.meshgrid(ids[0], ids[1]), paddle.nonzero(ids)),
        ]


class Images(nn.Layer):
    inputs = (floats(2, 4, 6, 7),)

    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList(
            [
                nn.Conv2D(4, 6, 3, 2, "SAME", groups=2),
                nn.Conv2D(4, 4, 2, padding=[1, 0, 2, 1], dilation=2, groups=4),
                nn.Conv2D(7, 3, 3, padding="VALID", data_format="NHWC"),
                nn.Conv2DTranspose(4, 2, 3, 2, 1, output_padding=1),
                nn.Conv2DTranspose(4, 4, 3, 2, "SAME", groups=4),
                nn.GroupNorm(2, 4),
                nn.InstanceNorm2D(4),
                nn.LayerNorm([6, 7]),
                nn.BatchNorm2D(7, data_format="NHWC"),
                nn.PReLU(4),
            ]
        )

    def forward(self, x):
        sizes = paddle.shape(x)
        return [
            *(layer(x) for layer in self.layers),
            *(
                F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
                F.max_pool2d(x, 2, 2, "SAME"),
                F.avg_pool2d(x, 3, 2, 1),
            ),
            *(
                F.avg_pool2d(x, 3, 2, 1, True, False),
                F.avg_pool2d(x, 2, 2, 0, True),
                F.avg_pool1d(x[:, 0], 2),
            ),
            *(F.max_pool2d(x, 1, 2, ceil_mode=True), F.avg_pool2d(x, 4, 2, "SAME", exclusive=False)),
            *(F.max_pool2d(x[:, :, :1], 2, 2), F.interpolate(x, [1, 3], mode="bilinear")),
            *(F.adaptive_avg_pool2d(x, [4, 3]), F.adaptive_max_pool2d(x, [4, 3])),
            *(F.interpolate(x, [9, 5], mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
            F.interpolate(x, scale_factor=1.5, mode="bilinear", align_mode=1),
            F.interpolate(x, [sizes[2] * 2, sizes[3] + 1], mode="bilinear", align_corners=True),
            *(F.pad(x, [1, 2, 0, 1], mode) for mode in ("constant", "reflect", "replicate", "circular")),
            *(F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2), F.unfold(x, 2)),
        ]


class Branches(nn.Layer):
    inputs = (floats(2, 3),)

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        if x.sum() > 0:  # noqa: SIM108
            y = self.linear(x)
        else:
            y = x - 1
        count = paddle.zeros([], "int64")
        while count < paddle.shape(x)[0]:
            y, count = paddle.tanh(self.linear(y)) + x, count + 1
        return y, count


class Recurrent(nn.Layer):
    inputs = (floats(2, 5, 3),)
    unknown_axes = 2

    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(3, 4, 2, "bidirect"), nn.GRU(8, 4)

    def forward(self, x):
        y, (hidden, cell) = self.lstm(x)
        return hidden, cell, *self.gru(y)


SMALL = {
    each.__name__.lower(): each
    for each in (Transformer, Recommender, Mathematics, Movement, Images, Branches, Recurrent)
}


def _randomise(model):
    """With the first weights and statistics, a deep network's results barely depend on its input."""
    for layer in model.sublayers():
        if isinstance(layer, nn.Conv2D | nn.Linear):
            shape = layer.weight.shape
            inputs = shape[0] if len(shape) == 2 else int(np.prod(shape[1:]))
            layer.weight.set_value(floats(*shape) * (1.7 / inputs) ** 0.5)
        for parameter in layer.parameters(include_sublayers=False):
            if parameter.ndim == 1:
                parameter.set_value(
                    parameter.numpy() + RANDOM.uniform(-0.2, 0.2, parameter.shape).astype("f")
                )


def _fit_statistics(model, shape):
    """Roughly those of such inputs, so that differences between them reach the last layer."""
    norms = [layer for layer in model.sublayers() if hasattr(layer, "_variance")]
    for layer in norms:
        layer._momentum = 0.0
    if norms:
        model(paddle.to_tensor(floats(4, *shape[1:])))
    for layer in norms:
        layer._variance.set_value(
            layer._variance.numpy() + RANDOM.uniform(0.05, 0.2, layer._variance.shape).astype("f")
        )


def export(folder, name):
    name, _, size = name.partition(":")
    paddle.seed(0)
    if size:
        model = getattr(paddle.vision.models, name)(num_classes=10)
        inputs = [floats(2, 1 if name == "LeNet" else 3, int(size), int(size))]
    else:
        model = SMALL[name]()
        inputs = model.inputs
    _randomise(model)
    if size:
        _fit_statistics(model, inputs[0].shape)
    model.eval()
    results = paddle.utils.flatten(model(*map(paddle.to_tensor, inputs)))
    np.savez(f"{folder}/{name}.inputs.npz", *inputs)
    np.savez(f"{folder}/{name}.results.npz", *(each.numpy() for each in results))
    unknown = getattr(model, "unknown_axes", 1)
    specs = [paddle.static.InputSpec([None] * unknown + [*x.shape[unknown:]], x.dtype) for x in inputs]
    paddle.jit.save(paddle.jit.to_static(model, specs, full_graph=True), f"{folder}/{name}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[2:]:
        export(sys.argv[1], name)
