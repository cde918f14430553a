"""The layout transform: where it is inserted, and that values of any layout are right wherever they go."""

import numpy as np
import pytest

import oarlock
from oarlock import ops, static
from oarlock.graph.definition import DEFINITIONS
from oarlock.kernels import registry
from oarlock.nn import functional
from support.op_table.windows import conv2d, max_pool2d

# No two sizes are equal, so that mixing up two axes cannot go unseen.
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
FILTER = np.random.default_rng(1).normal(size=(3, 3, 3, 3))


@pytest.fixture(params=["cpu", "simulated"])
def executor(request, mode):
    return static.Executor(request.param, mode=mode)


@pytest.fixture(params=[IMAGES.shape, (None,) * 4], ids=["known", "unknown"])
def x(request):
    images = static.data("x", list(request.param), "float64")
    images.stop_gradient = False
    return images


def channels_last(images):
    """The same values, from a kernel that writes NHWC."""
    return functional.max_pool2d(images, 1)


def parameter(values, name):
    initializer = oarlock.nn.initializer.Assign(values)
    return static.create_parameter(values.shape, values.dtype, name, default_initializer=initializer)


def transforms(fetches, kind="layout", place="cpu"):
    plan = static.plan(static.default_main_program(), place, fetches)
    return [
        (each.var, each.source, each.target, each.op, each.slot)
        for each in plan.transforms
        if each.kind == kind
    ]


def kernels(fetches):
    (segment,) = static.plan(static.default_main_program(), "cpu", fetches).segments
    return [kernel.ops for kernel in segment.general().main.kernels]


def check(executor, fetches, expected, **feed):
    results = executor.run(feed={"x": IMAGES, **feed}, fetch_list=fetches)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-11, atol=1e-11, strict=True)
        assert result.flags.c_contiguous


def test_a_chain_changes_layout_once_each_way(executor, x):
    weight = parameter(FILTER, "filter")
    hidden = functional.relu(functional.conv2d(x, weight, FILTER[0, 0, 0], padding=1)) * 2
    result = functional.max_pool2d(functional.conv2d(hidden, weight, padding=1) + hidden, 2)
    assert transforms([result], place=executor.place) == [
        ("x", "NCHW", "NHWC", "conv2d", "Input"),
        (result.name, "NHWC", "NCHW", "fetch", "X"),
    ]
    executor.run(static.default_startup_program())
    expected = np.maximum(conv2d(IMAGES, FILTER, FILTER[0, 0, 0], padding=1), 0) * 2
    pooled = max_pool2d(conv2d(expected, FILTER, padding=1) + expected, kernel_size=2)
    check(executor, [result, hidden, x, hidden], [pooled, expected, IMAGES, expected])


def test_one_transform_serves_every_reader(x):
    total = (functional.conv2d(x, FILTER, padding=1) + functional.avg_pool2d(x, 1) + x).sum()
    assert transforms([total]) == [("x", "NCHW", "NHWC", "conv2d", "Input")]


def test_data_in_nhwc_format_needs_no_transform(executor):
    x = static.data("x", [None, None, None, 3], "float64")
    x.stop_gradient = False
    hidden = functional.relu(functional.conv2d(x, FILTER, FILTER[0, 0, 0], padding=1, data_format="NHWC"))
    result = functional.max_pool2d(hidden, 2, data_format="NHWC")
    assert transforms([result, *static.gradients([result], [x])], place=executor.place) == []
    assert not any("transpose" in ops for ops in kernels([result]))
    expected = max_pool2d(np.maximum(conv2d(IMAGES, FILTER, FILTER[0, 0, 0], padding=1), 0), kernel_size=2)
    check(executor, [result], [expected.transpose(0, 2, 3, 1)], x=IMAGES.transpose(0, 2, 3, 1))


def test_filters_and_their_gradients_stay_row_major(x):
    weight = parameter(FILTER, "filter")
    hidden = functional.conv2d(functional.conv2d(x, weight, padding=1), weight)
    loss = (hidden * hidden).sum()
    oarlock.optimizer.Adam().minimize(loss)
    assert transforms([loss]) == [("x", "NCHW", "NHWC", "conv2d", "Input")]


def test_a_channels_last_filter_is_read_as_it_lies(executor, x):
    result = functional.conv2d(x, channels_last(x), padding=1)
    assert [each[3] for each in transforms([result])] == ["max_pool2d", "fetch"]
    check(executor, [result], [conv2d(IMAGES, IMAGES, padding=1)])


@pytest.mark.parametrize("shape", [(2, 1, 4, 5), (2, 3, 1, 1)])
def test_an_image_that_is_in_both_layouts_is_not_transformed(executor, shape):
    values = np.random.default_rng(2).normal(size=shape)
    weight = FILTER[:, : shape[1]]
    result = functional.conv2d(static.data("x", [None, *shape[1:]], "float64"), weight, padding=1)
    assert [each[3] for each in transforms([result])] == ["fetch"]
    check(executor, [result], [conv2d(values, weight, padding=1)], x=values)


def test_bias_and_activation_fuse_into_the_product(x):
    result = functional.relu(functional.conv2d(x, FILTER, FILTER[0, 0, 0]))
    assert ["conv2d", "add", "relu"] in kernels([result])


def test_a_sum_over_images_fuses_with_channels_last_arithmetic(x):
    assert ["exp", "sum"] in [ops[-2:] for ops in kernels([oarlock.exp(channels_last(x)).sum([0, 2, 3])])]


def softmax(values, axis):
    return np.exp(values) / np.exp(values).sum(axis, keepdims=True)


# What reads a channels-last value, and its NumPy twin if that is spelt differently.
READERS = {
    "broadcast": [lambda x: x * IMAGES[0, :, :1] + IMAGES[0, 0, 0]],
    "beside row-major": [lambda x: x * IMAGES[::-1].copy()],
    "to rank 5": [lambda x: x * np.stack([IMAGES, -IMAGES])],
    "where": [lambda x: oarlock.where(x > 0, x, x * x), lambda x: np.where(x > 0, x, x * x)],
    "assign": [oarlock.assign, np.copy],
    "reshape": [lambda x: x.reshape([3, 2, 5, 4])],
    "flatten": [lambda x: oarlock.flatten(x, 1, 2), lambda x: x.reshape(2, 12, 5)],
    "transpose": [lambda x: x.transpose([0, 3, 1, 2])],
    "transpose to memory order": [lambda x: x.transpose([0, 2, 3, 1])],
    "transpose in place": [lambda x: x.transpose([0, 1, 2, 3])],
    "slice": [lambda x: x[:, 1:, ::-1, ::2]],
    "select": [lambda x: x[1]],
    "expand": [lambda x: x[:, :, :1].expand([2, 3, 4, 5]), lambda x: x[:, :, :1].repeat(4, 2)],
    "shuffle": [
        lambda x: x.reshape([2, 3, 2, 2, 5]).transpose([0, 2, 1, 3, 4]).reshape([2, 6, 2, 5]),
    ],
    "gather": [lambda x: x[:, [2, 0, 2]]],
    "concat": [lambda x: oarlock.concat([x, x * 2], 1), lambda x: np.concatenate([x, x * 2], 1)],
    "sum of channels": [lambda x: x.sum(1, keepdim=True), lambda x: x.sum(1, keepdims=True)],
    "mean for each channel": [lambda x: x.mean((0, 2, 3))],
    "centred": [lambda x: x - x.mean((2, 3), keepdim=True), lambda x: x - x.mean((2, 3), keepdims=True)],
    "max": [lambda x: x.max(-1, keepdim=True), lambda x: x.max(-1, keepdims=True)],
    "softmax of channels": [lambda x: functional.softmax(x, 1), lambda x: softmax(x, 1)],
    "softmax of rows": [functional.softmax, lambda x: softmax(x, -1)],
    "matmul": [lambda x: x @ IMAGES[0, 0].T.copy()],
    "batched matmul": [lambda x: x @ x.transpose([0, 1, 3, 2])],
}


@pytest.mark.rotated
@pytest.mark.parametrize("name", READERS)
def test_other_ops_read_channels_last_values(executor, x, name):
    ours, theirs = READERS[name][0], READERS[name][-1]
    result = ours(channels_last(x))
    # A result of rank 4 goes on into a channels-last kernel, and its gradient comes back out of one.
    again = channels_last(result) if result.ndim == 4 else result
    (gradient,) = static.gradients([(again * again).sum()], [x])
    check(executor, [result, again], [theirs(IMAGES)] * 2)
    direction = np.random.default_rng(3).normal(size=IMAGES.shape)
    ahead, behind = (np.square(theirs(IMAGES + step * direction)).sum() for step in (1e-6, -1e-6))
    (slopes,) = executor.run(feed={"x": IMAGES}, fetch_list=[gradient])
    np.testing.assert_allclose((slopes * direction).sum(), (ahead - behind) / 2e-6, rtol=1e-6, atol=1e-6)


def test_positions_and_shapes_are_logical(executor, x):
    images = channels_last(x)
    fetches = [oarlock.argmax(images, 1), oarlock.argmax(images), oarlock.shape(images).astype("int64")]
    check(executor, fetches, [IMAGES.argmax(1), IMAGES.argmax(), np.array(IMAGES.shape)])


def test_copies_between_places_keep_the_layout(executor, x):
    first = channels_last(x) + 1
    with static.device_guard("cpu"):
        second = functional.conv2d(first * 2, FILTER, padding=1)
    result = functional.max_pool2d(second + first, 2)
    assert [each[3] for each in transforms([result], place=executor.place)] == ["max_pool2d", "fetch"]
    on_host = conv2d((IMAGES + 1) * 2, FILTER, padding=1)
    expected = max_pool2d(on_host + IMAGES + 1, kernel_size=2)
    check(executor, [first, second, result], [IMAGES + 1, on_host, expected])


def test_a_training_step_copies_only_its_feed_and_its_fetch(mode, x):
    place = oarlock.SimulatedPlace(0)
    hidden = functional.max_pool2d(oarlock.nn.Conv2D(3, 4, 2, padding="SAME", dtype="float64")(x), 2)
    loss = functional.avg_pool2d(hidden, 2, padding=1).mean()
    oarlock.optimizer.Adam().minimize(loss)
    executor, copies = (
        static.Executor(place, mode=mode),
        oarlock.DeviceContextPool.instance().get(place).copies,
    )
    executor.run(static.default_startup_program())
    executor.run(feed={"x": IMAGES}, fetch_list=[loss])
    before = (copies.to_device, copies.to_host)
    executor.run(feed={"x": IMAGES}, fetch_list=[loss])
    assert (copies.to_device, copies.to_host) == (before[0] + 1, before[1] + 1)


@pytest.mark.parametrize("chosen", [True, False])
def test_branches_read_and_return_channels_last_values(executor, x, chosen):
    images, flag = channels_last(x) * 2, static.data("flag", [], "bool")
    picked = static.nn.cond(flag, lambda: functional.conv2d(images, FILTER, padding=1), lambda: images)
    result = channels_last(picked) + images
    (gradient,) = static.gradients([result], [x])
    expected = conv2d(IMAGES * 2, FILTER, padding=1) if chosen else IMAGES * 2
    flipped = FILTER[:, :, ::-1, ::-1].transpose(1, 0, 2, 3)
    slopes = conv2d(np.ones_like(IMAGES), flipped, padding=1) if chosen else np.ones_like(IMAGES)
    check(
        executor,
        [picked, result, gradient],
        [expected, expected + IMAGES * 2, slopes * 2 + 2],
        flag=np.array(chosen),
    )


def test_a_size_computed_from_data_cuts_a_segment_through_channels_last_values(executor, x):
    images = channels_last(x) + 1
    rows = (images[0, 0, :, 0] < 100).sum() - 1
    result = functional.max_pool2d(images[:, :, :rows], 2) + images.sum()
    assert len(static.plan(static.default_main_program(), "cpu", [result]).segments) == 2
    check(executor, [result], [max_pool2d(IMAGES[:, :, :3] + 1, kernel_size=2) + (IMAGES + 1).sum()])


@pytest.mark.parametrize("shape", [IMAGES.shape, (2, 3, 1, 1)])
def test_state_is_kept_row_major(executor, shape):
    expected = np.random.default_rng(4).normal(size=shape)
    state = parameter(expected, "state")
    updated = channels_last(state) * 2 + functional.conv2d(state, FILTER, padding=1)
    oarlock.assign(updated, state)
    executor.run(static.default_startup_program())
    for _ in range(2):
        expected = expected * 2 + conv2d(expected, FILTER, padding=1)
        np.testing.assert_allclose(executor.run(fetch_list=[updated])[0], expected)
        np.testing.assert_allclose(np.array(static.global_scope().find_var("state").get_tensor()), expected)


def test_an_optimizer_takes_a_channels_last_gradient(executor):
    state = parameter(IMAGES, "state")
    oarlock.optimizer.Momentum(0.1, 0.5).minimize(oarlock.square(channels_last(state)).sum())
    executor.run(static.default_startup_program())
    executor.run()
    executor.run()
    # The velocity is 2x, then 0.5 * 2x + 2 * 0.8x.
    np.testing.assert_allclose(np.array(static.global_scope().find_var("state").get_tensor()), IMAGES * 0.54)


def test_a_fetched_tensor_is_row_major_and_can_be_fed(executor, x):
    result = channels_last(x) + 1
    (tensor,) = executor.run(feed={"x": IMAGES}, fetch_list=[result], return_numpy=False)
    assert tensor.array.flags.c_contiguous
    check(executor, [result], [IMAGES + 1 + 1], x=tensor)


def test_a_channels_last_variable_can_be_fed(executor, x):
    images = channels_last(x)
    result = functional.max_pool2d(images + 1, 2)
    (value,) = executor.run(feed={images.name: np.asfortranarray(IMAGES)}, fetch_list=[result])
    np.testing.assert_array_equal(value, max_pool2d(IMAGES + 1, kernel_size=2))


def test_an_image_is_uploaded_before_its_layout_and_dtype_change(mode):
    x = static.data("x", [None, 3, 4, 5], "float32")
    result = functional.conv2d(x, np.ones((2, 3, 1, 1), "float64"))
    plan = static.plan(static.default_main_program(), "simulated", [result], mode=mode)
    assert [each.kind for each in plan.transforms if each.var == "x"] == ["place", "layout", "dtype"]
    feed = {"x": IMAGES.astype("float32")}
    (value,) = static.Executor("simulated", mode=mode).run(feed=feed, fetch_list=[result])
    np.testing.assert_allclose(value, feed["x"].sum(1, "float64", keepdims=True).repeat(2, 1), atol=1e-12)


def test_a_16_bit_float_travels_before_it_is_widened(mode):
    x = static.data("x", [None, 3, 4, 5], "float16")
    result = functional.max_pool2d(x, 2)
    plan = static.plan(static.default_main_program(), "simulated", [result], mode=mode)
    assert [(each.var, each.kind) for each in plan.transforms] == [
        *(("x", kind) for kind in ("place", "layout", "dtype")),
        *((result.name, kind) for kind in ("dtype", "layout", "place")),
    ]
    halves = IMAGES.astype("float16")
    (value,) = static.Executor("simulated", mode=mode).run(feed={"x": halves}, fetch_list=[result])
    np.testing.assert_array_equal(value, max_pool2d(halves, kernel_size=2).astype("float16"), strict=True)


def test_concat_slices_and_copies_carry_the_layout(executor, x):
    pooled, expected = functional.max_pool2d(x, 1), np.concatenate([IMAGES, IMAGES[:, 1:] * 2], 1)
    result = functional.max_pool2d(oarlock.concat([pooled.clone(), pooled[:, 1:] * 2], 1), 2)
    assert len(transforms([result])) == 2
    (value,) = executor.run(feed={"x": IMAGES}, fetch_list=[result])
    np.testing.assert_array_equal(value, max_pool2d(expected, kernel_size=2))


def shuffled(x):
    return x.reshape(2, 2, 3, 4, 5).transpose(0, 2, 1, 3, 4).reshape(2, 6, 4, 5)


def padded(mode):
    return lambda x: np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 2)], mode)


# What may lie between two convolutions, and its NumPy twin.
LINKS = {
    "gate": (
        lambda x: x * channels_last(functional.adaptive_avg_pool2d(x, 1)),
        lambda x: x * x.mean((2, 3), keepdims=True),
    ),
    "strip": (lambda x: x.mean(3, keepdim=True), lambda x: x.mean(3, keepdims=True)),
    "resize": (lambda x: functional.interpolate(x, scale_factor=2), lambda x: x.repeat(2, 2).repeat(2, 3)),
    "pad": (lambda x: functional.pad(x, [2, 2, 1, 1]), padded("constant")),
    "reflect": (lambda x: functional.pad(x, [2, 2, 1, 1], "reflect"), padded("reflect")),
    "shuffle": (
        lambda x: functional.channel_shuffle(oarlock.concat([x, -x], 1), 2),
        lambda x: shuffled(np.concatenate([x, -x], 1)),
    ),
    "split": (lambda x: oarlock.split(x, [1, 2], 1)[1], lambda x: x[:, 1:]),
    "crop": (lambda x: oarlock.crop(x, [-1, -1, 2, 3]), lambda x: x[:, :, :2, :3]),
    "same shape": (lambda x: x.reshape([0, 0, 0, 0]), np.copy),
    "there and back": (lambda x: abs(x.transpose([0, 2, 3, 1])).transpose([0, 3, 1, 2]), abs),
}


@pytest.mark.parametrize("name", LINKS)
def test_an_image_stays_channels_last(executor, x, name):
    ours, theirs = LINKS[name]
    result = channels_last(functional.relu(ours(channels_last(x))))
    assert [each[3] for each in transforms([result])] == ["max_pool2d", "fetch"]
    check(executor, [result], [np.maximum(theirs(IMAGES), 0)])


ORDERS = [(1, 0), (0, 2, 1), (2, 0, 1), (3, 1, 0, 2), (0, 2, 3, 4, 1)]


def define_copy_in(order):
    """An op whose kernel wants its input in that order, and checks that it gets it."""

    @ops.define_op
    class CopyIn(ops.OpDefinition):
        name = f"copy_in_{''.join(map(str, order))}"

        def infer_meta(self, x):
            return x

        def gradient(self, grad, out, x):
            return ops.apply(self.name, grad)

    @ops.register_kernel(CopyIn.name, layout=order)
    def copy_in(context, out, x):
        assert x.transpose(order if x.ndim == len(order) else range(x.ndim)).flags.c_contiguous
        return x + 0

    return lambda x: ops.apply(CopyIn.name, x)


@pytest.fixture(params=ORDERS, ids=str)
def order(request):
    return request.param


@pytest.fixture
def copy_in(order):
    before = set(DEFINITIONS)
    yield define_copy_in(order)
    for name in set(DEFINITIONS) - before:
        del DEFINITIONS[name]
        registry.kernels_of(name).clear()
        registry._portable[:] = [each for each in registry._portable if each[0] != name]
        registry.EXTENDED.discard(name)


def tensor_of_rank(rank):
    values = np.random.default_rng(rank).normal(size=(4, 3, 5, 6, 2)[:rank])
    variable = static.data("x", [None, *values.shape[1:]], "float64")
    variable.stop_gradient = False
    return variable, values


# Ops for any rank, each with its NumPy twin if that is spelt differently.
OF_ANY_RANK = [
    [lambda x: x * x[0] + 1],
    [lambda x: x[None] + x],
    [lambda x: x[1:, ::-1]],
    [lambda x: x[:, [2, 0]]],
    [lambda x: x.T],
    [lambda x: x.reshape([-1])],
    [lambda x: x.sum(0)],
    [lambda x: x.max(1, keepdim=True), lambda x: x.max(1, keepdims=True)],
    [lambda x: x.mean(-1, keepdim=True), lambda x: x.mean(-1, keepdims=True)],
    [lambda x: oarlock.concat([x, -x], 1), lambda x: np.concatenate([x, -x], 1)],
    [lambda x: oarlock.split(x, [1, 2], 1)[1], lambda x: x[:, 1:]],
    [lambda x: functional.softmax(x, 1), lambda x: softmax(x, 1)],
    [lambda x: oarlock.cumsum(x, 1), lambda x: x.cumsum(1)],
    [lambda x: x @ np.arange(2.0 * x.shape[-1]).reshape(-1, 2)],
    [
        lambda x: (
            x.reshape([2, 2, *x.shape[1:]])
            .transpose([1, 0, *range(2, x.ndim + 1)])
            .reshape([4, *x.shape[1:]])
        )
    ],
]


def test_a_kernel_may_ask_for_any_order_of_axes(executor, order, copy_in):
    x, values = tensor_of_rank(len(order))
    permuted = copy_in(x)
    results = [copy_in(ours(permuted)) for ours, *_ in OF_ANY_RANK]
    check(executor, results, [each[-1](values) for each in OF_ANY_RANK], x=values)

    (gradient,) = static.gradients([sum((each * each).sum() for each in results)], [x])
    direction = np.random.default_rng(3).normal(size=values.shape)
    ahead, behind = (
        sum(np.square(each[-1](values + step * direction)).sum() for each in OF_ANY_RANK)
        for step in (1e-6, -1e-6)
    )
    (slopes,) = executor.run(feed={"x": values}, fetch_list=[gradient])
    np.testing.assert_allclose((slopes * direction).sum(), (ahead - behind) / 2e-6, rtol=1e-6)


def test_a_chain_in_any_order_changes_layout_once_each_way(order, copy_in):
    x, _ = tensor_of_rank(len(order))
    result = copy_in(oarlock.concat([functional.relu(copy_in(x))[1:], x], 0) * 2)
    row_major, permuted = "NCHW" if len(order) == 4 else "row-major", f"axes{order}".replace(" ", "")
    assert [each[:3] for each in transforms([result])] == [
        ("x", row_major, permuted),
        (result.name, permuted, row_major),
    ]


def test_a_loop_carries_a_value_of_any_order(executor, order, copy_in):
    x, values = tensor_of_rank(len(order))
    permuted = copy_in(x)
    _, result = static.nn.while_loop(
        lambda count, _: count < 3,
        lambda count, total: [count + 1, copy_in(total) + permuted],
        [oarlock.zeros([], "int64"), permuted],
    )
    check(executor, [result], [4 * values], x=values)


@pytest.mark.parametrize(
    ("layout", "message"), [("NWHC", "there is no layout 'NWHC'"), ((0, 2), r"each axis once.*\[0, 2\]")]
)
def test_an_invalid_layout_is_refused(layout, message):
    with pytest.raises(ValueError, match=message):
        ops.register_kernel("relu", layout=layout)


@pytest.mark.parametrize("shape", [(2, 6, 9), (None, 6, None)], ids=["known", "unknown"])
def test_a_chain_of_1d_convolutions_changes_layout_once_each_way(executor, shape):
    generator = np.random.default_rng(2)
    sounds, weights = generator.normal(size=(2, 6, 9)), generator.normal(size=(6, 6, 3))
    y, expected, filter = static.data("sounds", list(shape), "float64"), sounds, parameter(weights, "filter")
    for _ in range(3):
        y = y + oarlock.tanh(functional.conv1d(y, filter, padding=1))
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(expected, [(0, 0), (0, 0), (1, 1)]), 3, 2)
        expected = expected + np.tanh(np.einsum("nclk,ock->nol", windows, weights))
    executor.run(static.default_startup_program())
    (result,) = executor.run(feed={"sounds": sounds}, fetch_list=[y])
    np.testing.assert_allclose(result, expected, rtol=1e-11, atol=1e-11)
    assert [each[0] for each in transforms([y]) if each[0] != "filter"] == ["sounds", y.name]
    assert sum("conv2d" in each and "tanh" in each for each in kernels([y])) == 3


@pytest.mark.parametrize("shape", [(0, 0, -1), (0, 0, 5, 4), (0, 0, 2, 2, 5), (0, 0, 20, 1)])
def test_a_reshape_of_the_spatial_axes_keeps_channels_last(executor, x, shape):
    y = oarlock.tanh(channels_last(x).reshape(list(shape))).sum(2)
    (grad,) = static.gradients([y], [x])
    inner = np.tanh(IMAGES).reshape(2, 3, *shape[2:])
    check(executor, [y, grad], [inner.sum(2), 1 - np.tanh(IMAGES) ** 2])
