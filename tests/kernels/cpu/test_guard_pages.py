"""No kernel touches memory that it does not own. `make soak` checks the same for every op."""

import faulthandler
import multiprocessing
import os
import resource
import signal

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.places import HOST
from oarlock.kernels.cpu.codegen.arguments import Address
from oarlock.kernels.cpu.runtime.table import Table
from oarlock.nn import functional
from support.attention_checks import check as check_attention, check_gradient, normal, operands
from support.guarded_memory import SHAPES, guard_pages, vectors_like
from support.random_graph_checks import check_graph
from support.random_graphs import random_graph

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
RANDOM = np.random.default_rng(0)


@pytest.fixture(params=[name for name in SHAPES if name != "baseline"])
def guarded(request, thread_setting):
    """Each width of vector, with work split for three threads."""
    oarlock.set_num_threads(3)
    with vectors_like(request.param), guard_pages():
        yield


@pytest.fixture
def check(guarded):
    """Compares `build(x, weight)` with reference mode. Small integers keep the sums exact."""

    def run(build, x_shape, weight_shape, is_fed=False):
        x, weight = (RANDOM.integers(-2, 3, shape).astype("float32") for shape in (x_shape, weight_shape))
        feed, scope = {"x": x}, static.Scope()
        with static.program_guard(program := static.Program(), static.Program()):
            if is_fed:
                second, feed["weight"] = static.data("weight", weight_shape), weight
            else:
                second = static.create_parameter(weight_shape, "float32")
                scope.var(second.name).get_tensor().set(weight, HOST)
            result = build(static.data("x", x_shape), second)
        value, expected = (
            static.Executor("cpu", mode).run(program, feed, [result], scope=scope)[0]
            for mode in ("compiled", "reference")
        )
        np.testing.assert_allclose(value, expected, rtol=1e-5, atol=1e-6)

    return run


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("elements", [-1, 0, 1])
@pytest.mark.parametrize("in_arena", [False, True])
def test_an_access_that_is_off_by_one_does_crash(monkeypatch, in_arena, elements):
    put, x = Table._put, static.data("x", [3, 3])

    def misplaced(table, position, arguments):
        def moved(each):
            if type(each) is not Address or (each.buffer not in table._memory.slots) is not in_arena:
                return each
            return each._replace(offset=each.offset + elements)

        put(table, position, [*map(moved, arguments)])

    def run():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        monkeypatch.setattr(Table, "_put", misplaced)
        with guard_pages():
            static.Executor("cpu").run(feed={"x": np.ones((3, 3), "float32")}, fetch_list=[(x + 1) @ x])

    (child := multiprocessing.get_context("fork").Process(target=run)).start()
    child.join()
    assert child.exitcode in ((-signal.SIGSEGV, -signal.SIGBUS) if elements else (0,))


@pytest.mark.parametrize("number", range(5))
@pytest.mark.arm(cases=5)
def test_random_graphs(guarded, number):
    check_graph(random_graph(number), static.Executor("cpu"))


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 3, 5), (13, 19, 61), (51, 515, 253)])
@pytest.mark.arm(cases=2)
def test_matmuls(check, rows, depth, columns, is_fed):
    check(oarlock.matmul, [rows, depth], [depth, columns], is_fed)
    check(lambda x, y: oarlock.matmul(x, y, True, True), [depth, rows], [columns, depth], is_fed)


def test_the_widest_block_stays_clear_of_the_tables(check):
    """Three vectors to a tile and four to the epilogue leave no narrower block than twelve."""
    oarlock.set_num_threads(1)
    check(lambda x, y: (x @ y / 64).tanh(), [9, 512], [512, 141], is_fed=True)


def test_attention(guarded):
    cases = [[*operands(queries, keys), *normal((queries, keys))] for queries, keys in ((2, 3), (29, 261))]
    check_attention(static.Executor("cpu"), cases)
    check_attention(static.Executor("cpu"), [[*each, each[3] < 1] for each in cases])
    check_gradient(static.Executor("cpu"), [[*each, each[3] < 1] for each in cases], is_causal=True)


@pytest.mark.parametrize("channels", [3, 19])
@pytest.mark.parametrize("is_depthwise", [False, True])
@pytest.mark.arm(cases=2)
def test_convolutions(check, channels, is_depthwise):
    options = {"groups": channels if is_depthwise else 1, "data_format": "NHWC"}
    shapes = [2, 5, 13, channels], [channels, 1 if is_depthwise else channels, 3, 3]
    check(lambda x, y: functional.conv2d(x, y, padding=int(is_depthwise), **options), *shapes)
    if not is_depthwise:
        check(lambda x, y: functional.conv2d_transpose(x, y, stride=2, **options), *shapes)


@pytest.mark.parametrize("columns", [3, 37])
@pytest.mark.arm(cases=2)
def test_tails(check, columns):
    check(lambda x, y: x * y, [3, columns], [columns])
    check(lambda x, y: (x * y).sum(1), [3, columns], [columns])
    check(lambda x, y: (x * y).max(0), [3, columns], [columns])


def test_a_sum_that_is_split_between_threads(check):
    check(lambda x, y: (x * y).sum(0), [4001, 37], [37])
