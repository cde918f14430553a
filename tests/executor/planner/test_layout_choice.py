"""Free ops get the layouts that transform the fewest bytes."""

import itertools
import math
import random
import subprocess
import sys

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.nn import functional
from support.op_table.windows import max_pool2d

IMAGES = np.random.default_rng(0).normal(size=(2, 6, 4, 8))


def channels_last(images):
    return functional.max_pool2d(images, 1)


def enlarged(images):
    return functional.interpolate(images, scale_factor=2)


def layout_transforms(fetches, place="cpu"):
    plan = static.plan(static.default_main_program(), place, fetches)
    return [each for each in plan.transforms if each.kind == "layout"]


def transformed(*fetches):
    return [(each.var, each.target) for each in layout_transforms(list(fetches))]


@pytest.fixture(
    params=[IMAGES.shape, (None, 6, None, None), (None,) * 4], ids=["known", "channels", "unknown"]
)
def x(request):
    return static.data("x", list(request.param), "float64")


@pytest.mark.parametrize("method", ["nearest", "bilinear", "bicubic"])
def test_a_pooled_image_is_transformed_before_it_is_enlarged(x, method):
    pooled = functional.max_pool2d(x, 2)
    result = functional.interpolate(pooled, scale_factor=8, mode=method)
    assert transformed(result) == [("x", "NHWC"), (pooled.name, "NCHW")]
    assert layout_transforms([result])[1].reason == "running it in NCHW transforms the fewest bytes"

    executor, small = static.Executor("cpu"), static.data("small", [2, 6, 2, 4], "float64")
    alone = functional.interpolate(small, scale_factor=8, mode=method)
    feed = {"x": IMAGES, "small": max_pool2d(IMAGES, kernel_size=2)}
    np.testing.assert_allclose(*executor.run(feed=feed, fetch_list=[result, alone]), atol=1e-12)


def test_an_image_is_transformed_where_it_is_smallest(x):
    assert transformed(channels_last(enlarged(x)).sum()) == [("x", "NHWC")]
    cropped = x[:, :, ::2]
    assert transformed(channels_last(cropped).sum()) == [(cropped.name, "NHWC")]


def test_a_tie_leaves_the_transform_as_late_as_it_can_be(x):
    before = functional.relu(x * 2)
    after = functional.relu(channels_last(before) + 1)
    assert transformed(after) == [(before.name, "NHWC"), (after.name, "NCHW")]


def test_a_value_with_several_readers_counts_once(x):
    pooled = channels_last(x)
    halves = [pooled[:, :, start::2] for start in (0, 1, -4)]
    assert transformed(*halves) == [("x", "NHWC"), (pooled.name, "NCHW")]


def test_a_reader_that_reorders_its_input_itself_counts_too(x):
    pooled = channels_last(x)
    assert transformed(enlarged(pooled).flatten(1)) == [("x", "NHWC"), (pooled.name, "NCHW")]
    assert transformed(functional.relu(pooled).flatten(1)) == [("x", "NHWC")]


@pytest.mark.parametrize("is_written", [False, True])
def test_a_fixed_value_is_transformed_once_and_so_counts_for_little(is_written):
    small = static.data("small", [2, 6, 1, 8], "float64")
    table = static.create_parameter(IMAGES.shape, "float64", "table")
    pooled = channels_last(small)
    mean = (pooled * table).mean(3, keepdim=True)
    result = channels_last(mean).sum()
    if is_written:
        oarlock.assign(table + 1, table)
    expected = [(pooled.name, "NCHW"), (mean.name, "NHWC")] if is_written else [("table", "NHWC")]
    assert transformed(result) == [("small", "NHWC"), *expected]


def test_an_image_that_the_kernel_reads_in_place_costs_nothing():
    padded = functional.pad(static.data("x", [None, 3, 8, 8]), [0, 1, 0, 1])
    result = functional.conv2d(padded, np.ones((8, 3, 3, 3), "float32")).sum()
    assert transformed(result) == [(padded.name, "NHWC")]
    assert [each.var for each in layout_transforms([result], "gpu")] == ["x"]


# Each has its number of inputs and its NumPy twin. Only "pool" is not free.
OPS = {
    "pool": (1, channels_last, np.copy),
    "tanh": (1, oarlock.tanh, np.tanh),
    "enlarge": (1, enlarged, lambda x: x.repeat(2, 2).repeat(2, 3)),
    "crop": (1, lambda x: x[:, :, 1:], lambda x: x[:, :, 1:]),
    "subtract": (2, oarlock.subtract, np.subtract),
    "concat": (2, lambda *parts: oarlock.concat(parts, 1), lambda *parts: np.concatenate(parts, 1)),
}


def random_graph(generator):
    """The variables, their values, and (op, inputs' positions) for each but the two feeds."""
    variables = [static.data(name, IMAGES.shape, "float64") for name in "xy"]
    arrays, steps = [IMAGES, IMAGES[::-1] * 2], []
    while len(steps) < 10:
        name = generator.choice(["pool", *OPS])
        count, ours, theirs = OPS[name]
        inputs = generator.sample(range(len(arrays))[-4:], count)
        shapes = {arrays[each].shape for each in inputs}
        if len(shapes) == 1 and 2 < min(shapes)[2] < 16 and (name, inputs) not in steps:
            steps.append((name, inputs))
            variables.append(ours(*(variables[each] for each in inputs)))
            arrays.append(theirs(*(arrays[each] for each in inputs)))
    return variables, arrays, steps


def fewest_bytes(arrays, steps, fetched):
    def cost(layouts):
        made = ["NCHW", "NCHW", *layouts]
        wanted = {(each, "NCHW") for each in fetched}
        wanted.update(
            (each, layout) for (_, inputs), layout in zip(steps, layouts, strict=True) for each in inputs
        )
        return sum(arrays[each].nbytes for each, layout in wanted if layout != made[each])

    options = (["NHWC"] if name == "pool" else ["NCHW", "NHWC"] for name, _ in steps)
    return min(map(cost, itertools.product(*options)))


@pytest.mark.parametrize("seed", range(40))
def test_no_choice_of_layouts_transforms_fewer_bytes(seed):
    variables, arrays, steps = random_graph(generator := random.Random(seed))
    read = {each for _, inputs in steps for each in inputs}
    fetched = [each for each in range(2, len(arrays)) if each not in read or generator.random() < 0.15]
    fetches = [variables[each] for each in fetched]
    total = sum(8 * math.prod(each.meta.shape) for each in layout_transforms(fetches))
    assert total == fewest_bytes(arrays, steps, fetched)

    executor = static.Executor(
        "simulated" if seed % 3 else "cpu", mode="compiled" if seed % 2 else "reference"
    )
    results = executor.run(feed={"x": arrays[0], "y": arrays[1]}, fetch_list=fetches)
    for result, each in zip(results, fetched, strict=True):
        np.testing.assert_allclose(result, arrays[each], atol=1e-12, strict=True)


ORDINARY = """
import sys, oarlock
from oarlock import nn, static
from oarlock.nn import functional as F
x = F.relu(nn.Conv2D(3, 8, 3)(static.data("x", [None, 3, 16, 16]) / 255))
gate = F.sigmoid(nn.Conv2D(8, 8, 1)(F.adaptive_avg_pool2d(x, 1)))
x = F.relu(x + nn.BatchNorm2D(8)(nn.Conv2D(8, 8, 3, padding=1)(x)) * gate)
loss = nn.Linear(8 * 7 * 7, 10)(F.relu(F.max_pool2d(x, 2)).flatten(1)).mean()
oarlock.optimizer.Adam().minimize(loss)
for fetch in loss, F.interpolate(x, scale_factor=2):
    static.plan(static.default_main_program(), "cpu", [fetch])
    print("networkx" in sys.modules)
"""


def test_networkx_is_imported_only_for_a_real_choice():
    done = subprocess.run([sys.executable, "-c", ORDINARY], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "True"]
