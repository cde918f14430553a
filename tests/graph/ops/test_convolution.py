"""What the op table leaves out: mixes of settings, new sizes, ties, `Conv` calls, and the layers."""

import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.executor.compiler.loops import LoopCollector
from oarlock.graph.definition import find_definition
from oarlock.graph.ir.calls import Conv, ConvDirection
from oarlock.graph.layouts import TO_CHANNELS_LAST
from oarlock.graph.ops.windows.convolution_sizes import Convolution
from oarlock.graph.sizes import same_shape
from oarlock.kernels.cpu.backend import CPUBackend
from oarlock.kernels.cpu.compiler import CPUCompiler
from oarlock.nn import functional
from support.op_table import windows


def declare(name, shape, dtype="float64"):
    variable = static.data(name, list(shape), dtype)
    variable.stop_gradient = False
    return variable


def check_with_gradients(executor, function, reference, variables, arrays, generator):
    """Compares the value, and each gradient's slope in a random direction."""
    dtype = variables[0].dtype
    arrays = [each.astype(dtype).astype("float64") for each in arrays]
    tolerances = {"float64": (1e-12, 1e-5), "float32": (1e-5, 2e-4)}[dtype.name]
    expected = reference(*arrays)
    seed = generator.normal(size=expected.shape)
    result = function(*variables)
    fetches = [result, *static.gradients([result * seed], variables)]
    feed = {variable.name: array.astype(dtype) for variable, array in zip(variables, arrays, strict=True)}
    value, *gradients = executor.run(feed=feed, fetch_list=fetches)
    np.testing.assert_allclose(value, expected.astype(dtype), atol=tolerances[0], strict=True)
    for position, gradient in enumerate(gradients):
        direction = generator.normal(size=arrays[position].shape)
        ahead, behind = (
            reference(*arrays[:position], arrays[position] + step * direction, *arrays[position + 1 :])
            for step in (1e-7, -1e-7)
        )
        np.testing.assert_allclose(
            (gradient * direction).sum(), ((ahead - behind) * seed).sum() / 2e-7, atol=tolerances[1]
        )


def check_random_convolution(executor, seed, dtype):
    generator = np.random.default_rng(seed)

    def pick(count, low=1, high=3):
        return generator.integers(low, high, count, endpoint=True).tolist()

    (groups, batch), (reads, writes), window = pick(2), pick(2, high=2), pick(2)
    options = {"stride": pick(2), "dilation": pick(2, high=2), "groups": groups}
    options["padding"] = ["SAME", 0, pick(2, 0), pick(4, 0)][seed % 4]
    shapes = [(batch, groups * reads, *pick(2, 5, 8)), (groups * writes, reads, *window)]
    image = (None, groups * reads, None, None) if seed % 3 else shapes[0]
    check_with_gradients(
        executor,
        lambda x, weight: functional.conv2d(x, weight, **options),
        lambda x, weight: windows.conv2d(x, weight, **options),
        [declare("x", image, dtype), declare("weight", shapes[1], dtype)],
        [generator.normal(size=shape) for shape in shapes],
        generator,
    )


@pytest.mark.rotated
@pytest.mark.soak
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_random_convolutions(executor, seed, dtype):
    check_random_convolution(executor, seed, dtype)


@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1}, {"dilation": 2}])
def test_the_gradient_of_a_wide_filter(executor, options):
    generator, shapes = np.random.default_rng(0), [(2, 33, 7, 6), (50, 33, 2, 3)]
    check_with_gradients(
        executor,
        lambda x, weight: functional.conv2d(x, weight, **options),
        lambda x, weight: windows.conv2d(x, weight, **options),
        [declare("x", (None, 33, None, None)), declare("weight", shapes[1])],
        [generator.normal(size=shape) for shape in shapes],
        generator,
    )


@pytest.mark.rotated
@pytest.mark.soak
@pytest.mark.parametrize("seed", range(24))
def test_random_poolings(executor, seed):
    generator = np.random.default_rng(seed)
    window, stride = generator.integers(1, 5, (2, 2)).tolist()
    padding = generator.integers(np.repeat(window, 2)).tolist() if seed % 5 else "SAME"
    options = {
        "kernel_size": window,
        "stride": stride,
        "padding": padding,
        "ceil_mode": seed % 4 < 2 and padding != "SAME",
    }
    name = "max_pool2d" if seed % 2 else "avg_pool2d"
    if name == "avg_pool2d":
        options["exclusive"] = seed < 12
    shape = (*generator.integers(1, 4, 2).tolist(), *generator.integers(4, 8, 2).tolist())
    check_with_gradients(
        executor,
        lambda x: getattr(functional, name)(x, **options),
        lambda x: getattr(windows, name)(x, **options),
        [declare("x", (None, shape[1], None, None) if seed % 3 else shape)],
        [generator.normal(size=shape)],
        generator,
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_conv_call_gets_contiguous_operands_and_even_padding(monkeypatch, seed):
    """The back end here checks each `Conv` call that it is given, and then computes it with a matmul."""
    real_call, real_supports, called = LoopCollector.call, CPUBackend.supports, set()

    def run_call(loops, call):
        if not isinstance(call, Conv):
            return real_call(loops, call)
        called.add(call.direction)
        assert all(operand.is_contiguous for operand in call.operands)
        height, width = call.paddings
        assert type(height) is type(width) is int
        first, second, result = call.first.shape, call.second.shape, call.result.shape
        name, image, filter, output = {
            ConvDirection.FORWARD: ("conv2d", first, second, result),
            ConvDirection.INPUT_GRAD: ("conv2d_input_grad", result, second, first),
            ConvDirection.FILTER_GRAD: ("conv2d_filter_grad", first, result, second),
        }[call.direction]
        logical = ((shape[0], shape[3], *shape[1:3]) for shape in (image, filter))
        settings = {"strides": call.strides, "dilations": call.dilations, "groups": call.groups}
        sizes = Convolution(*logical, paddings=(height, height, width, width), **settings)
        assert same_shape([sizes.shape[axis] for axis in TO_CHANNELS_LAST], output)
        return loops.contiguous(find_definition(name).with_matmul(loops, sizes, result, *call.operands))

    monkeypatch.setattr(
        CPUBackend, "supports", lambda cpu, call: isinstance(call, Conv) or real_supports(cpu, call)
    )
    monkeypatch.setattr(LoopCollector, "call", run_call)
    check_random_convolution(static.Executor(oarlock.CPUPlace()), seed, "float32")
    assert called == set(ConvDirection)


def test_new_batch_and_image_sizes_compile_nothing(monkeypatch):
    real, compiled = CPUCompiler.compile, []
    monkeypatch.setattr(CPUCompiler, "compile", lambda *given: compiled.append(given) or real(*given))
    generator = np.random.default_rng(0)
    weight = generator.normal(size=(4, 2, 3, 3))

    def network(module, x):
        hidden = module.conv2d(x, weight, stride=2, padding="SAME")
        hidden = module.max_pool2d(hidden, kernel_size=3, stride=2, padding=1, ceil_mode=True)
        return module.avg_pool2d(hidden, kernel_size=2, stride=1, padding=1)

    x = declare("x", (None, 2, None, None))
    result = network(functional, x)
    fetches, executor = [result, *static.gradients([result], [x])], static.Executor(oarlock.CPUPlace())
    for batch, height, width in [(2, 9, 8), (5, 12, 17), (1, 1, 3), (0, 4, 4)]:
        images = generator.normal(size=(batch, 2, height, width))
        value, gradient = executor.run(feed={"x": images}, fetch_list=fetches)
        np.testing.assert_allclose(value, network(windows, images), atol=1e-12, strict=True)
        # The network is homogeneous, so its sum is the gradient times the input.
        np.testing.assert_allclose((gradient * images).sum(), value.sum())
    # The step, and the filter's packings for the convolution and for its gradient.
    assert len(compiled) == 3


def test_ceil_mode_adds_no_window_that_is_wholly_outside(executor):
    images = np.arange(42.0).reshape(1, 1, 6, 7)
    result = functional.avg_pool2d(declare("x", images.shape), 1, 2, ceil_mode=True)
    (value,) = executor.run(feed={"x": images}, fetch_list=[result])
    assert result.shape[2:] == [3, 4]
    np.testing.assert_array_equal(value, images[:, :, ::2, ::2], strict=True)


@pytest.mark.parametrize(
    ("image", "padding", "maxima", "slopes"),
    [
        ([[1, 2, 0], [2, 2, 2]], 0, [[2, 2]], [[0, 2, 0], [0, 0, 0]]),
        ([[9, 1, 3], [np.nan, np.nan, 2]], 0, [[np.nan, np.nan]], [[0, 0, 0], [1, 1, 0]]),
        ([[-np.inf, -np.inf]], [1, 0, 1, 0], [[-np.inf, -np.inf]], [[2, 0]]),
    ],
    ids=["tie", "NaN", "padding beside -inf"],
)
def test_the_first_maximum_gets_the_gradient(executor, image, padding, maxima, slopes):
    x = declare("x", (1, 1, None, None))
    result = functional.max_pool2d(x, 2, 1, padding)
    value, gradient = executor.run(
        feed={"x": np.float64([[image]])}, fetch_list=[result, *static.gradients([result], [x])]
    )
    np.testing.assert_array_equal(value, [[maxima]])
    np.testing.assert_array_equal(gradient, [[slopes]])


def test_layers_have_paddles_parameter_names_and_initializers(executor):
    layer, bare = nn.Conv2D(32, 64, 3, groups=2), nn.Conv2D(2, 3, (1, 2), bias=False)
    x = static.data("x", [None, 5, 5, 4])
    static.nn.conv2d(x, 6, 3, data_format="NHWC")
    static.nn.conv2d(x, 4, 3, groups=4, bias_attr=False, use_cudnn=False, data_format="NHWC")
    assert bare.bias is None
    assert {each.name: tuple(each.shape) for each in static.default_main_program().all_parameters()} == {
        "conv2d_0.w_0": (64, 16, 3, 3),
        "conv2d_0.b_0": (64,),
        "conv2d_1.w_0": (3, 2, 1, 2),
        "conv2d_2.w_0": (6, 4, 3, 3),
        "conv2d_2.b_0": (6,),
        "depthwise_conv2d_0.w_0": (4, 1, 3, 3),
    }
    executor.run(static.default_startup_program())
    weight, bias = executor.run(fetch_list=[layer.weight, layer.bias])
    np.testing.assert_allclose(weight.std(), (2 / (32 * 9)) ** 0.5, rtol=0.05)
    assert not bias.any()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: nn.Conv2D(3, 4, 3, padding_mode="mirror"), ValueError, "padding_mode must be one of"),
        (lambda x: nn.Conv1D(3, 4, 3, 1, "SAME", padding_mode="reflect"), ValueError, "padding in numbers"),
        (lambda x: nn.Conv2D(3, 4, 3, device="cpu"), NotImplementedError, "device"),
        (lambda x: nn.Conv2D(3, 4, 3, groups=2), ValueError, "groups must divide"),
        (lambda x: nn.Conv1D(3, 4, 3)(x), ValueError, "a batch of sequences must have 3 axes"),
        (lambda x: nn.Conv2DTranspose(3, 4, 3, 2, output_padding=2)(x), ValueError, "below the stride"),
        (lambda x: nn.Conv2DTranspose(3, 4, 3, 2, "SAME", 1)(x), ValueError, "cannot be combined"),
        (lambda x: nn.Conv2DTranspose(3, 4, 3)(np.ones((1, 2, 2, 2))), ValueError, "has 2 channels"),
        (lambda x: functional.pad(x, [1, 2, 3]), ValueError, "two amounts for each padded axis"),
        (lambda x: functional.pixel_shuffle(np.ones((1, 6, 2, 2)), 2), ValueError, "no multiple of 4"),
        (lambda x: static.nn.conv2d(x, 4, 3), ValueError, "channels, so they must be known"),
        (lambda x: functional.conv2d(x, np.ones((4, 3, 1, 1)), np.ones(1)), ValueError, "for each filter"),
        (lambda x: functional.max_pool2d(x, 2, padding="FULL"), ValueError, "'SAME' or 'VALID'"),
    ],
)
def test_what_cannot_be_honoured_raises(build, error, message):
    with pytest.raises(error, match=message):
        build(static.data("x", [None] * 4))


@pytest.mark.parametrize(("padding", "sizes", "wrong"), [(1, (5, 6), 7), ("SAME", (5, 6), 4)])
def test_a_transposed_convolution_is_the_adjoint_for_each_output_size(executor, padding, sizes, wrong):
    generator = np.random.default_rng(0)
    weight, small = generator.normal(size=(2, 3, 3)), generator.normal(size=(2, 2, 3))
    x, y = (static.data(name, [None] * 3, "float64") for name in "xy")
    options = {"stride": 2, "padding": padding}
    spread = functional.conv1d_transpose(y, weight, output_size=oarlock.shape(x)[2], **options)
    products = [(spread * x).sum(), (functional.conv1d(x, weight, **options) * y).sum()]
    for size in sizes:
        feed = {"x": generator.normal(size=(2, 3, size)), "y": small}
        np.testing.assert_allclose(*executor.run(feed=feed, fetch_list=products))
    with pytest.raises(ValueError, match="output_size must be a size that"):
        executor.run(feed={"x": np.ones((2, 3, wrong)), "y": small}, fetch_list=[spread])


def test_pooling_ops_take_dilations(executor):
    images = np.random.default_rng(0).normal(size=(1, 2, 5, 6))
    x = static.data("x", [None] * 4, "float64")
    x.stop_gradient = False
    sliding = {
        "window": (2, 2),
        "strides": (1, 2),
        "paddings": (0,) * 4,
        "ceil_mode": False,
        "dilations": (3, 2),
    }
    maxima = oarlock.ops.apply("max_pool2d", x, **sliding)
    means = oarlock.ops.apply("avg_pool2d", x, exclusive=True, divisor=None, **sliding)
    results = executor.run(feed={"x": images}, fetch_list=[maxima, means, *static.gradients(means, x)])
    windows = np.lib.stride_tricks.sliding_window_view(images, (4, 3), (2, 3))[:, :, :, ::2, ::3, ::2]
    np.testing.assert_array_equal(results[0], windows.max((4, 5)))
    np.testing.assert_allclose(results[1], windows.mean((4, 5)))
    np.testing.assert_array_equal(results[2][0, 0], np.outer([1, 1, 0, 1, 1], [1, 0, 2, 0, 1, 0]) / 4)


def test_norms_dropout_and_resizing_keep_images_channels_last(place):
    x = static.data("x", [None, 4, None, None])
    layers = [nn.BatchNorm2D(4), nn.Dropout(), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2)]
    layers += [
        nn.Upsample(scale_factor=1.5, mode="bicubic"),
        nn.AdaptiveAvgPool2D(3),
        nn.Conv2DTranspose(4, 4, 2),
    ]
    loss = nn.Sequential(nn.Conv2D(4, 4, 3), *layers)(x).square().mean()
    oarlock.optimizer.SGD(0.1).minimize(loss)
    plan = static.plan(static.default_main_program(), place, fetch_list=[loss])
    assert [each.var for each in plan.transforms if each.kind == "layout"] == ["x"]
    assert plan.uncompiled == []


def test_resizing_takes_sizes_and_scales_from_tensors_and_any_dtype(executor):
    x, size, scale = (
        static.data("x", [1, 1, None], "uint8"),
        static.data("size", [1], "int32"),
        static.data("scale", []),
    )
    results = [functional.interpolate(x, size), functional.interpolate(x, scale_factor=scale)]
    for length in (6, 20):
        feed = {"x": np.arange(10, dtype="uint8").reshape(1, 1, 10), "size": [length], "scale": length / 10}
        for result in executor.run(feed=feed, fetch_list=results):
            np.testing.assert_array_equal(
                result[0, 0], (np.arange(length) * 10 // length).astype("uint8"), strict=True
            )


def test_resizing_spreads_an_infinity_only_where_it_has_weight(executor):
    x = np.array([[[1, np.inf, 3, 4, 5]]], "float32")
    results = [
        functional.adaptive_avg_pool1d(x, 4),
        functional.interpolate(x, 3, mode="linear", align_corners=True),
    ]
    means, corners = executor.run(fetch_list=results)
    assert means.ravel().tolist() == [np.inf, np.inf, 3.5, 4.5]
    assert corners.ravel().tolist() == [1, 3, 5]


def test_a_small_network_learns_to_tell_rows_from_columns(executor):
    generator = np.random.default_rng(0)

    def batch(count):
        images, labels = generator.normal(0, 0.3, (count, 1, 10, 10)), generator.integers(2, size=count)
        for image, label in zip(images, labels, strict=True):
            (image[0].T if label else image[0])[generator.integers(10)] += 1
        return {"x": images.astype("float32"), "label": labels}

    oarlock.seed(0)
    model = nn.Sequential(
        nn.Conv2D(1, 6, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2D(2),
        nn.Conv2D(6, 8, 2),
        nn.ReLU(),
        nn.AvgPool2D(2),
        nn.Flatten(),
        nn.Linear(32, 2),
    )
    logits = model(static.data("x", [None, 1, 10, 10]))
    loss = functional.cross_entropy(logits, static.data("label", [None], "int64"))
    test_program = static.default_main_program().clone(for_test=True)
    oarlock.optimizer.Adam(0.02).minimize(loss)
    executor.run(static.default_startup_program())
    for _ in range(80):
        executor.run(feed=batch(32))
    unseen = batch(200)
    (scores,) = executor.run(test_program, unseen, [logits])
    assert (scores.argmax(1) == unseen["label"]).mean() > 0.95


@pytest.mark.soak
@pytest.mark.parametrize(
    ("channels", "writes", "groups", "side", "window", "options"),
    [
        (19, 19, 19, 45, 3, {"padding": 1}),
        (200, 200, 200, 33, 5, {"padding": 2, "stride": (2, 1)}),
        (8, 8, 8, 41, 3, {"padding": [0, 3, 2, 1], "stride": (3, 2), "dilation": 2}),
        (50, 24, 1, 21, 3, {"padding": 1}),
        (7, 40, 1, 30, 5, {}),
        (6, 9, 3, 30, 3, {"stride": 2, "dilation": 2}),
        (5, 3, 1, 40, 2, {"stride": 2}),
    ],
)
def test_images_large_enough_for_several_tasks_strips_and_blocks(
    cpu_target, channels, writes, groups, side, window, options
):
    generator, options = np.random.default_rng(0), options | {"groups": groups}
    shapes = [(3, channels, side, side + 2), (writes, channels // groups, window, window)]
    x, weight = declare("x", (None, channels, None, None), "float32"), declare("weight", shapes[1], "float32")
    result = functional.conv2d(x, weight, **options).abs()
    fetches = [result, *static.gradients(result, [x, weight])]
    # Whole numbers, so that every order of addition gives the same result.
    arrays = [generator.integers(-2, 3, shape).astype("float32") for shape in shapes]
    feed = {"x": arrays[0], "weight": arrays[1]}
    compiled, reference = (
        static.Executor("cpu", mode).run(feed=feed, fetch_list=fetches) for mode in ("compiled", "reference")
    )
    for value, expected in zip(compiled, reference, strict=True):
        np.testing.assert_array_equal(value, expected)


@pytest.mark.parametrize(("batch", "groups"), [(0, 1), (1, 1), (3, 2)])
def test_the_gradient_of_a_small_filter_over_large_images(executor, batch, groups):
    x, filter = static.data("x", [None, 4, 34, 36]), static.data("filter", [6, 4 // groups, 2, 3])
    filter.stop_gradient = False
    grad, generator = static.data("grad", [None, 6, 33, 34]), np.random.default_rng(0)
    fetches = static.gradients(functional.conv2d(x, filter, groups=groups), [filter], grad)
    shapes = {"x": (batch, 4, 34, 36), "filter": filter.shape, "grad": (batch, 6, 33, 34)}
    feed = {name: generator.integers(-3, 4, shape).astype("float32") for name, shape in shapes.items()}
    windows = np.lib.stride_tricks.sliding_window_view(feed["x"], (2, 3), (2, 3))
    expected = np.einsum(
        "ngihwyx,ngohw->goiyx",
        windows.reshape(batch, groups, 4 // groups, 33, 34, 2, 3),
        feed["grad"].reshape(batch, groups, 6 // groups, 33, 34),
    )
    np.testing.assert_array_equal(
        executor.run(feed=feed, fetch_list=fetches)[0], expected.reshape(filter.shape)
    )
