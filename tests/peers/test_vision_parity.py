"""Norms, dropout, transposed and 1-D windows, padding and resizing, under Paddle 3.3 and under Oarlock."""

import os
import subprocess
import sys

import numpy as np
import pytest

import oarlock
from support.parity import assert_same, paddle, with_gradient

pytestmark = pytest.mark.filterwarnings("ignore:When training")

RANDOM = np.random.default_rng(0)
INPUTS = {
    rank: RANDOM.normal(size=shape).astype("float32")
    for rank, shape in {2: (6, 4), 3: (2, 4, 7), 4: (2, 4, 6, 4), 5: (1, 4, 2, 3, 4)}.items()
}


def call(name, rank, *arguments, **options):
    described = ", ".join([*map(str, arguments), *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(name, rank, arguments, options, id=f"{name}({described})")


@pytest.mark.parametrize(
    ("name", "rank", "arguments", "options"),
    [
        call("normalize", 2),
        call("normalize", 2, p=3, axis=0),
        call("upsample", 4, [9, 3], mode="bilinear", align_mode=1),
        call("interpolate", 4, scale_factor=[1.3, 0.7], mode="bicubic"),
        call("interpolate", 4, scale_factor=1.3, mode="bilinear", recompute_scale_factor=True),
        call("interpolate", 4, [4, 7], data_format="NHWC"),
        call("interpolate", 4, [4, 3], mode="area"),
        call("interpolate", 3, [9], mode="linear", align_corners=True, data_format="NWC"),
        call("interpolate", 5, [3, 2, 5], mode="trilinear"),
        call("pad", 2, [1, 0, 0, 2], value=3),
        call("pad", 2, [1, 0, 0, 2], pad_from_left_axis=False),
        call("pad", 4, [1, 2]),
        call("zeropad2d", 4, [1, 0, 2, 3], "NHWC"),
    ],
)
def test_functions(executor, name, rank, arguments, options):
    def function(p, x, _):
        return getattr(p.nn.functional, name)(x, *arguments, **options)

    assert_same(executor, with_gradient(function, INPUTS[rank]), atol=2e-5)


# Each of these layers calls the function of the same name.
LAYERS = [
    call("LayerNorm", 4, [6, 4], 0.001),
    call("LayerNorm", 2, 4, bias=False),
    call("GroupNorm", 4, 2, 4),
    call("GroupNorm", 4, 2, 4, data_format="NHWC"),
    call("InstanceNorm1D", 3, 4),
    call("InstanceNorm2D", 4, 4, 0.1),
    call("InstanceNorm3D", 5, 4),
    call("BatchNorm", 2, 4, act="relu", momentum=0.5),
    call("BatchNorm1D", 3, 7, data_format="NLC"),
    call("BatchNorm2D", 4, 4, 0.5, 0.1),
    call("BatchNorm2D", 4, 4, use_global_stats=True),
    call("BatchNorm3D", 5, 4),
    call("LocalResponseNorm", 4, 2, 0.5),
    call("Conv1D", 3, 4, 2, 3, 2, [1, 2], groups=2),
    call("Conv1D", 3, 7, 2, 2, padding=1, padding_mode="circular", data_format="NLC"),
    call("Conv2D", 4, 4, 2, 3, padding=2, padding_mode="reflect"),
    call("Conv1DTranspose", 3, 4, 2, 3, 2, 1, 1, 2),
    call("Conv2DTranspose", 4, 4, 2, (3, 2), (2, 3), [1, 0, 0, 1], (0, 2), (1, 2)),
    call("Conv2DTranspose", 4, 4, 4, 3, 2, "SAME", groups=4, data_format="NHWC"),
    call("MaxPool1D", 3, 3, 2, 1, True),
    call("MaxPool2D", 4, (2, 3), 2, 1, True),
    call("AvgPool1D", 3, 3, 2, 1, False),
    call("AdaptiveAvgPool1D", 3, 3),
    call("AdaptiveAvgPool2D", 4, (2, None), "NHWC"),
    call("AdaptiveAvgPool3D", 5, 1),
    call("AdaptiveMaxPool1D", 3, 1, True),
    call("AdaptiveMaxPool2D", 4, (4, 3), True),
    call("Unfold", 4, [2, 3], [2, 1], [1, 0, 0, 2], 2),
    call("PixelShuffle", 4, 2, "NHWC"),
    call("PixelUnshuffle", 4, 2),
    call("ChannelShuffle", 4, 2),
    call("Pad1D", 3, 2, "replicate"),
    call("Pad2D", 4, [1, 0, 2, 3], "reflect", data_format="NHWC"),
    call("Pad3D", 5, [1, 0, 0, 1, 2, 0], value=2.0),
    call("ZeroPad2D", 4, 1),
    call("Upsample", 4, [3, 9], mode="bicubic", align_corners=True),
    call("UpsamplingNearest2D", 4, scale_factor=2),
    call("UpsamplingBilinear2D", 4, [7, 5]),
]


def with_set_parameters(p, name, arguments, options):
    """The layer, with a weight and a bias that follow from their shapes."""
    kind = getattr(p.nn, name)
    with p.static.program_guard(p.static.Program(), p.static.Program()), p.utils.unique_name.guard():
        shapes = [tuple(each.shape) for each in kind(*arguments, **options).parameters()]
    attributes = {
        attribute: p.nn.initializer.Assign(np.random.default_rng(1).normal(size=shape).astype("float32"))
        for attribute, shape in zip(
            ("param_attr" if name == "BatchNorm" else "weight_attr", "bias_attr"), shapes, strict=False
        )
    }
    return kind(*arguments, **options, **attributes)


@pytest.mark.parametrize(("name", "rank", "arguments", "options"), LAYERS)
def test_layers(executor, name, rank, arguments, options):
    described = []

    def script(p, tensor):
        x, layer = tensor(INPUTS[rank]), with_set_parameters(p, name, arguments, options)
        state = [
            (path, each.name, list(each.shape), each.stop_gradient) for path, each in layer.named_parameters()
        ]
        described.append((layer.full_name(), state))
        results = layer(x)
        y, *masks = results if isinstance(results, tuple | list) else [results]
        trained = [each for each in layer.parameters() if not each.stop_gradient]
        return [y, *masks, *p.static.gradients((y * y * y).mean(), [x, *trained])]

    assert_same(executor, script, atol=1e-4)
    assert described[0] == described[1]


def test_batch_norm_trains_alike_and_keeps_the_same_running_statistics(executor):
    def script(p, tensor):
        x, layer = tensor(INPUTS[4]), p.nn.BatchNorm2D(4, momentum=0.6)
        loss = ((layer(x * 2 + 1) - x * x) ** 2).mean()
        p.optimizer.SGD(0.1).minimize(loss)
        return [loss, layer._mean, layer._variance]

    assert_same(executor, script, steps=3)


def test_second_order_gradient_of_batch_norm(executor):
    def script(p, tensor):
        x, weight, bias = (
            tensor(INPUTS[4]),
            tensor([1, -2, 0.5, 3], "float32"),
            tensor([0, 1, 2, 3], "float32"),
        )
        layer = p.nn.BatchNorm2D(4)
        y = p.nn.functional.batch_norm(x, layer._mean, layer._variance, weight, bias, training=True)
        (slope,) = p.static.gradients((y * y * y).mean(), x)
        return p.static.gradients((slope * slope).sum(), [x, weight])

    assert_same(executor, script, rtol=1e-3, atol=1e-4)


def test_dropout_where_it_is_not_random(executor):
    def script(p, tensor):
        image, volume = tensor(INPUTS[4]), tensor(INPUTS[5])
        layers = [
            p.nn.Dropout(0.3, mode="downscale_in_infer"),
            p.nn.Dropout2D(),
            p.nn.AlphaDropout(),
            p.nn.Dropout3D(),
        ]
        for layer in layers:
            layer.eval()
        evaluated = [layer(x) * 1 for layer, x in zip(layers, [image, image, image, volume], strict=True)]
        return [*evaluated, p.nn.functional.dropout(image, 1.0), p.nn.functional.alpha_dropout(image, 1.0)]

    assert_same(executor, script)


def static_layers(p, executor):
    """The parameters' names and shapes, and what one step gives."""
    static, half = p.static, p.ParamAttr(initializer=p.nn.initializer.Constant(0.5))
    x = static.data("x", [2, 4, 6, 4])
    x = static.nn.conv2d_transpose(x, 4, [12, 9], stride=2, groups=4, param_attr=half, act="sigmoid")
    x = static.nn.batch_norm(x, momentum=0.5, moving_mean_name="average", bias_attr=half)
    x = static.nn.group_norm(static.nn.group_norm(x, 2), 1, param_attr=half, act="relu")
    x = static.nn.instance_norm(static.nn.instance_norm(x) + x, param_attr=half, bias_attr=half)
    x = static.nn.layer_norm(x, shift=False, begin_norm_axis=3)
    executor.run(static.default_startup_program())
    result, average = executor.run(feed={"x": INPUTS[4]}, fetch_list=[x, "average"])
    names = sorted(f"{each.name} {list(each.shape)}" for each in x.block.all_parameters())
    return {"result": result, "average": average, "names": np.array(names)}


def test_static_layers(tmp_path):
    """Paddle has these only without PIR, which takes a process of its own."""
    environment = {**os.environ, "FLAGS_enable_pir_api": "0"}
    subprocess.run([sys.executable, __file__, tmp_path / "theirs.npz"], env=environment, check=True)
    ours, theirs = static_layers(oarlock, oarlock.static.Executor("cpu")), np.load(tmp_path / "theirs.npz")
    assert ours["names"].tolist() == theirs["names"].tolist()
    for name in ("result", "average"):
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4, strict=True)


if __name__ == "__main__":
    np.savez(sys.argv[1], **static_layers(paddle, paddle.static.Executor(paddle.CPUPlace())))
