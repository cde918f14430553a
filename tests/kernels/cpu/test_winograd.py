"""Winograd convolution and its gradients: their error, what must stay as in direct convolution, and costs."""

import itertools

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.places import HOST
from oarlock.kernels.cpu.runtime import tasks
from oarlock.nn import functional
from support.guarded_memory import SHAPES, guard_pages, vectors_like

TAPS = list(itertools.product(range(3), repeat=2))


def direct(x, weight, grad, padding=(1, 1, 1, 1)):
    """The output and both gradients in float64, one element of the filter at a time."""
    x, weight, grad = (each.astype("float64") for each in (x, weight, grad))
    top, bottom, left, right = padding
    canvas, (rows, columns) = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)]), grad.shape[2:]
    output, canvas_grad, weight_grad = map(np.zeros_like, (grad, canvas, weight))
    with np.errstate(invalid="ignore"):
        for down, across in TAPS:
            window, matrix = (
                np.s_[..., down : down + rows, across : across + columns],
                weight[..., down, across],
            )
            output += np.einsum("nchw,oc->nohw", canvas[window], matrix, optimize=True)
            canvas_grad[window] += np.einsum("nohw,oc->nchw", grad, matrix, optimize=True)
            weight_grad[..., down, across] = np.einsum("nohw,nchw->oc", grad, canvas[window], optimize=True)
    return output, canvas_grad[..., top : top + x.shape[2], left : left + x.shape[3]], weight_grad


class Layer:
    """One convolution with both its gradients. Its batch is open, and by default its image's size."""

    def __init__(self, inputs, outputs, size=(None, None), padding=(1, 1, 1, 1)):
        self.inputs, self.outputs, self.padding = inputs, outputs, padding
        self.executor, self.program = static.Executor("cpu"), static.Program()
        with static.program_guard(self.program):
            x, weight = (
                static.data("x", [None, inputs, *size]),
                static.data("weight", [outputs, inputs, 3, 3]),
            )
            x.stop_gradient = weight.stop_gradient = False
            output = functional.conv2d(x, weight, padding=list(padding))
            grad = static.data("grad", output.shape)
            self.fetches = [output, *static.gradients([output], [x, weight], [grad])]

    def operands(self, batch, height, width):
        rows, columns = height + sum(self.padding[:2]) - 2, width + sum(self.padding[2:]) - 2
        shapes = {
            "x": (batch, self.inputs, height, width),
            "weight": (self.outputs, self.inputs, 3, 3),
            "grad": (batch, self.outputs, rows, columns),
        }
        generator = np.random.default_rng(0)
        return {name: generator.standard_normal(shape, "float32") for name, shape in shapes.items()}

    def run(self, feed):
        return self.executor.run(self.program, feed, self.fetches)

    def check(self, feed, tolerance=1e-5):
        """NaNs and infinities must be in the same places."""
        for value, expected in zip(self.run(feed), direct(**feed, padding=self.padding), strict=True):
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(value, expected, rtol=0, atol=tolerance * largest)

    def winograd_kernels(self):
        return str(static.plan(self.program, "cpu", fetch_list=self.fetches)).count("(Winograd)")


@pytest.fixture(scope="module")
def layer():
    return Layer(32, 48)


def test_open_sizes_from_empty_to_several_blocks(layer):
    assert layer.winograd_kernels() == 3
    for sizes in [(0, 5, 5), (1, 1, 1), (1, 7, 7), (3, 1, 9), (2, 13, 18), (1, 5, 270), (70, 8, 8)]:
        layer.check(layer.operands(*sizes))


@pytest.mark.parametrize("padding", [(0, 0, 0, 0), (2, 0, 1, 2)])
def test_other_paddings(padding):
    layer = Layer(32, 48, padding=padding)
    layer.check(layer.operands(2, 11, 9))


def test_a_wide_layer_with_a_large_mean():
    layer = Layer(528, 144, (6, 7))
    feed = layer.operands(9, 6, 7)
    layer.check(feed)
    layer.check(feed | {"x": feed["x"] + 100})


def test_small_images_get_small_tiles():
    layer = Layer(64, 64, (2, 2))
    assert layer.winograd_kernels() == 3
    layer.check(layer.operands(70, 2, 2))


@pytest.mark.parametrize(
    ("inputs", "outputs", "side"), [(3, 64, 32), (16, 16, 32), (36, 64, 32), (64, 64, 1)]
)
def test_layers_that_would_gain_too_little_stay_direct(inputs, outputs, side):
    assert Layer(inputs, outputs, (side, side)).winograd_kernels() == 0


@pytest.mark.parametrize("name", ["x", "grad"])
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_a_number_that_is_not_finite_stays_in_its_own_windows(layer, name, number):
    feed = layer.operands(2, 10, 41)
    feed[name][0, 3, 4, 7] = feed[name][1, 30, 9, 40] = number
    layer.check(feed)


def test_an_infinite_weight_reaches_only_its_own_channels(layer):
    feed = layer.operands(2, 10, 9)
    feed["weight"][5, 7, 1, 1] = np.inf
    layer.check(feed)


def test_large_finite_numbers_do_not_overflow(layer):
    feed = layer.operands(2, 10, 9)
    feed["x"] = np.sign(feed["x"]) * np.float32(3e38)
    layer.check(feed | {name: feed[name] * np.float32(1e-6) for name in ("weight", "grad")})


@pytest.mark.parametrize("scale", [1, 1 / 64])
def test_sums_of_numbers_with_few_bits_are_exact(layer, scale):
    feed = layer.operands(2, 10, 9)
    layer.check({name: np.round(each * 20) * np.float32(scale) for name, each in feed.items()}, tolerance=0)


def test_sums_of_large_whole_numbers_are_exact(layer):
    feed = {name: np.round(each / 4) for name, each in layer.operands(2, 10, 9).items()}
    feed["x"] *= 2**17 + 1
    layer.check(feed, tolerance=0)


def test_threads_and_pieces_share_the_work_and_repeat_their_bits(layer, thread_setting, monkeypatch):
    for threads, sizes in itertools.product([2, 5], [(1, 4, 12), (5, 30, 31)]):
        oarlock.set_num_threads(threads)
        layer.check(feed := layer.operands(*sizes))
        for first, second in zip(layer.run(feed), layer.run(feed), strict=True):
            np.testing.assert_array_equal(first, second)
    monkeypatch.setattr(tasks, "MOST_CYCLES_FOR_A_CALL", 100_000)
    layer.check(layer.operands(3, 20, 21))


@pytest.mark.parametrize("vectors", SHAPES)
@pytest.mark.arm
def test_each_width_of_vector_keeps_to_its_own_memory(vectors, thread_setting):
    oarlock.set_num_threads(3)
    with vectors_like(vectors), guard_pages():
        layer = Layer(80, 48) if vectors == "avx512" else Layer(72, 24)
        layer.check(feed := layer.operands(2, 9, 14))
        feed["x"][-1, -1, -1, -1] = np.nan
        layer.check(feed)


def test_a_fixed_weight_is_only_reordered_and_the_epilogue_fuses():
    feed, scope = Layer(32, 48).operands(2, 9, 14), static.Scope()
    weight = static.create_parameter([48, 32, 3, 3], "float32")
    scope.var(weight.name).get_tensor().set(feed["weight"], HOST)
    result = functional.relu(functional.conv2d(static.data("x", [None, 32, 9, 14]), weight, padding=1) + 1)
    plan = str(static.plan(static.default_main_program(), "cpu", fetch_list=[result]))
    assert "conv2d + add + relu (Winograd)" in plan and "float32[3, 32, 3, 3, 16]" in plan
    (value,) = static.Executor("cpu").run(feed={"x": feed["x"]}, fetch_list=[result], scope=scope)
    np.testing.assert_allclose(value, np.maximum(direct(**feed)[0] + 1, 0), atol=5e-4)
    np.testing.assert_array_equal(np.array(scope.find_var(weight.name).get_tensor()), feed["weight"])
