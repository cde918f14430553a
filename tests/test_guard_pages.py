"""No kernel touches memory that it does not own: feeds, weights and results lie against forbidden pages.

Code for instruction sets that this processor lacks runs too, since LLVM splits and joins their vectors.
"""

import ctypes
import mmap
import os

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.places import HOST
from oarlock.kernels.cpu import compiler, target
from oarlock.kernels.cpu.threads import THREADS
from oarlock.nn import functional

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
RANDOM = np.random.default_rng(0)


def guarded(array, at_end):
    """A copy that ends where a forbidden page begins, or begins where one ends."""
    page = mmap.PAGESIZE
    length = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    for offset in (0, page + length):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (length - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.fixture(params=["this processor", "64-byte vectors"])
def vectors(request, monkeypatch):
    chosen = target.current_target()
    if request.param == "64-byte vectors":
        chosen = chosen._replace(name="wide", vector_bytes=64, tiles=target._FOR_32_REGISTERS)
        monkeypatch.setitem(target._runnable(), chosen.name, chosen)
    with target.using_target(chosen.name):
        yield


@pytest.fixture
def check(vectors, monkeypatch):
    """Compares `build(x, weight)` with reference mode. Small integers keep the sums exact."""

    def run(build, x_shape, weight_shape, is_fed=False):
        x, weight = (RANDOM.integers(-2, 3, shape).astype("float32") for shape in (x_shape, weight_shape))
        for at_end in (False, True):
            monkeypatch.setattr(
                compiler,
                "result_allocator",
                lambda shape, dtype, at_end=at_end: lambda: guarded(np.full(shape, 77, dtype), at_end),
            )
            feed, scope = {"x": guarded(x, at_end)}, static.Scope()
            with static.program_guard(program := static.Program(), static.Program()):
                if is_fed:
                    second, feed["weight"] = static.data("weight", weight_shape), guarded(weight, at_end)
                else:
                    second = static.create_parameter(weight_shape, "float32")
                    scope.var(second.name).get_tensor().hold(guarded(weight, at_end), HOST)
                result = build(static.data("x", x_shape), second)
            value, expected = (
                static.Executor("cpu", mode).run(program, feed, [result], scope=scope)[0]
                for mode in ("compiled", "reference")
            )
            np.testing.assert_allclose(value, expected, rtol=1e-5, atol=1e-6)

    return run


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 3, 5), (13, 19, 61), (51, 515, 253)])
def test_products(check, rows, depth, columns, is_fed):
    check(oarlock.matmul, [rows, depth], [depth, columns], is_fed)
    check(lambda x, y: oarlock.matmul(x, y, True, True), [depth, rows], [columns, depth], is_fed)


def test_the_widest_block_stays_clear_of_the_tables(check, monkeypatch):
    """Three vectors to a tile and four to the epilogue leave no narrower block than twelve."""
    monkeypatch.setattr(THREADS, "count", 1)
    check(lambda x, y: (x @ y / 64).tanh(), [9, 512], [512, 141], is_fed=True)


@pytest.mark.parametrize("channels", [3, 19])
@pytest.mark.parametrize("is_depthwise", [False, True])
def test_convolutions(check, channels, is_depthwise):
    options = {"groups": channels if is_depthwise else 1, "data_format": "NHWC"}
    shapes = [2, 5, 13, channels], [channels, 1 if is_depthwise else channels, 3, 3]
    check(lambda x, y: functional.conv2d(x, y, padding=int(is_depthwise), **options), *shapes)
    if not is_depthwise:
        check(lambda x, y: functional.conv2d_transpose(x, y, stride=2, **options), *shapes)


@pytest.mark.parametrize("columns", [3, 37])
def test_tails(check, columns):
    check(lambda x, y: x * y, [3, columns], [columns])
    check(lambda x, y: (x * y).sum(1), [3, columns], [columns])
    check(lambda x, y: (x * y).max(0), [3, columns], [columns])
