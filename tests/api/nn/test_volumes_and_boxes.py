"""3-D windows, sampling and the ops of detectors, on every place and with sizes that only a run knows."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from oarlock import CPUPlace, nn, static
from oarlock.nn import functional as F
from oarlock.vision import ops

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, "float32")


def windows(x, kernel_size, stride):
    """[N, C, output positions..., kernel offsets...]"""
    return sliding_window_view(x, (kernel_size,) * 3, (2, 3, 4))[:, :, ::stride, ::stride, ::stride]


def test_a_convolution_of_volumes_and_its_gradients(executor):
    x, filter = static.data("x", [None, 2, None, 4, 4]), static.data("filter", [3, 2, 2, 2, 2])
    x.stop_gradient = False
    y = F.conv3d(x, filter, stride=2, padding=1)
    fetches = [y, *static.gradients(y, x, y), F.conv3d_transpose(y, filter, stride=2, padding=1)]
    feed = {"x": floats(2, 2, 6, 4, 4), "filter": floats(3, 2, 2, 2, 2)}
    result, gradient, transposed = executor.run(feed=feed, fetch_list=fetches)
    patches = windows(np.pad(feed["x"], [(0, 0)] * 2 + [(1, 1)] * 3), 2, 2)
    np.testing.assert_allclose(result, np.einsum("ncdhwijk,ocijk->nodhw", patches, feed["filter"]), atol=1e-5)
    spread = np.einsum("nodhw,ocijk->ncdihjwk", result, feed["filter"]).reshape(2, 2, 8, 6, 6)
    for actual in (gradient, transposed):
        np.testing.assert_allclose(actual, spread[..., 1:-1, 1:-1, 1:-1], atol=1e-4)


def test_pooling_volumes(executor):
    x, volumes = static.data("x", [None, 2, None, 5, 3]), floats(2, 2, 5, 5, 3)
    fetches = [*nn.MaxPool3D(3, 2, return_mask=True)(x), nn.AvgPool3D(3, 2, divisor_override=2)(x)]
    maxima, mask, halves = executor.run(feed={"x": volumes}, fetch_list=fetches)
    np.testing.assert_array_equal(maxima, windows(volumes, 3, 2).max((5, 6, 7)))
    picked = np.take_along_axis(volumes.reshape(2, 2, -1), mask.reshape(2, 2, -1), 2)
    np.testing.assert_array_equal(picked, maxima.reshape(2, 2, -1))
    np.testing.assert_allclose(halves, windows(volumes, 3, 2).sum((5, 6, 7)) / 2, atol=1e-5)


def test_a_filter_of_unknown_depth_must_fit_the_volume():
    x, filter = static.data("x", [1, 2, None, 2, 2]), static.data("filter", [1, 2, None, 2, 2])
    y, executor = F.conv3d(x, filter), static.Executor(mode="reference")
    feed = {"x": floats(1, 2, 3, 2, 2), "filter": floats(1, 2, 3, 2, 2)}
    (result,) = executor.run(feed=feed, fetch_list=[y])
    np.testing.assert_allclose(result.item(), np.vdot(*feed.values()), atol=1e-5)
    with pytest.raises(ValueError, match="the window must fit"):
        executor.run(feed=feed | {"x": floats(1, 2, 2, 2, 2)}, fetch_list=[y])


def test_volumes_stay_channels_last_between_layers():
    net = nn.Sequential(
        nn.Conv3D(8, 8, 3),
        nn.BatchNorm3D(8),
        nn.MaxPool3D(2),
        nn.Conv3DTranspose(8, 8, 2),
        nn.Conv3D(8, 8, 2),
    )
    net.eval()
    total = net(static.data("x", [2, 8, 6, 6, 6])).sum()
    plan = static.plan(static.default_main_program(), CPUPlace(), fetch_list=[total])
    assert len(plan.transforms) <= 1


def test_layers_of_volumes_have_paddles_parameters():
    x = static.data("x", [None, 4, 5, 6, 2])
    x = nn.Conv3D(2, 4, 3, padding=1, padding_mode="reflect", data_format="NDHWC")(x)
    x = nn.Conv3DTranspose(4, 6, 2, 2, groups=2, data_format="NDHWC")(x)
    x = static.nn.conv3d(x, 3, [1, 3, 3], data_format="NDHWC")
    x = static.nn.conv3d_transpose(x, 2, [9, 10, 13], data_format="NDHWC")
    assert list(x.shape) == [-1, 9, 10, 13, 2]
    parameters = static.default_main_program().all_parameters()
    assert {each.name: list(each.shape) for each in parameters if each.ndim > 1} == {
        "conv3d_0.w_0": [4, 2, 3, 3, 3],
        "conv3d_transpose_0.w_0": [4, 3, 2, 2, 2],
        "conv3d_1.w_0": [3, 6, 1, 3, 3],
        "conv3d_transpose_1.w_0": [3, 2, 2, 3, 4],
    }


def test_an_affine_grid_turns_an_image(executor):
    x, theta = static.data("x", [None, 2, 3, 4]), static.data("theta", [None, 2, 3])
    turned = F.grid_sample(x, F.affine_grid(theta, [-1, 2, 4, 3]))
    feed = {"x": floats(1, 2, 3, 4), "theta": np.float32([[[0, -1, 0], [1, 0, 0]]])}
    (result,) = executor.run(feed=feed, fetch_list=[turned])
    np.testing.assert_allclose(result, np.rot90(feed["x"], axes=(2, 3)), atol=1e-5)


def test_a_point_between_two_pixels_is_reflected_before_it_is_rounded():
    x, grid = static.data("x", [1, 1, 1, 4]), static.data("grid", [1, 1, 2, 2])
    feed = {"x": np.float32([[[[0, 1, 2, 3]]]]), "grid": np.float32([[[[-1.5, 0], [1.5, 0]]]])}
    picked = F.grid_sample(x, grid, "nearest", "reflection", False)
    assert static.Executor(mode="reference").run(feed=feed, fetch_list=[picked])[0].tolist() == [[[[0, 2]]]]


def test_roi_align_of_a_ramp_gives_the_centres_of_its_bins(executor):
    x, boxes = static.data("x", [2, 1, 8, 8]), static.data("boxes", [None, 4])
    pooled = ops.RoIAlign((1, 2))(x, boxes, static.data("counts", [2], "int32"))
    ramps = np.float32([np.tile(np.arange(8), (1, 8, 1)) + 100 * image for image in range(2)])
    feed = {"x": ramps, "boxes": np.float32([[1, 1, 5, 3], [2, 2, 3, 7]]), "counts": np.int32([1, 1])}
    (result,) = executor.run(feed=feed, fetch_list=[pooled])
    np.testing.assert_allclose(result.reshape(2, 2), [[1.5, 3.5], [101.75, 102.25]], rtol=1e-6)
    with pytest.raises(ValueError, match="boxes_num must add up to the number of boxes"):
        executor.run(feed=feed | {"counts": np.int32([2, 1])}, fetch_list=[pooled])


def test_nms_takes_each_category_on_its_own(executor):
    boxes, scores = static.data("boxes", [None, 4]), static.data("scores", [None])
    labels = static.data("labels", [None], "int64")
    feed = {
        "boxes": np.float32([[0, 0, 4, 4], [0, 0, 4, 5], [0, 1, 4, 4], [8, 8, 9, 9], [6, 6, 7, 7]]),
        "scores": np.float32([0.5, 0.9, 0.7, 0.1, 1.0]),
        "labels": np.int64([0, 0, 1, 1, 2]),
    }
    fetches = [ops.nms(boxes, 0.5, scores), ops.nms(boxes, 0.5, scores, labels, [0, 1], 2)]
    assert [each.tolist() for each in executor.run(feed=feed, fetch_list=fetches)] == [[4, 1, 3], [1, 2]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: F.conv3d(x, floats(2, 3, 1, 1, 1)), "has 2 channels"),
        (lambda x: F.conv3d(x, floats(2, 2, 5, 1, 1)), "window spans 5"),
        (lambda x: F.conv3d(x, floats(2, 2, 1, 1, 1), stride=[0, 1, 1]), "at least 1"),
        (lambda x: F.conv3d(x, floats(2, 2, 1, 1, 1), padding=[-1, 0, 0]), "negative"),
        (lambda x: F.max_pool3d(x, 2, padding=[1, 1]), "1, 3 or 6 integers"),
        (lambda x: F.grid_sample(x, floats(1, 2, 2, 2, 2)), "the grid must fit"),
        (lambda x: ops.yolo_box(x[0], np.int32([[8, 8]] * 2), [1, 1], 2, 0.1, 2), "each anchor needs"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(static.data("x", [1, 2, 4, 4, 4]))
