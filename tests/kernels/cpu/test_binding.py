"""A new shape is bound natively: it repeats none of the work in Python, and its arena is sound and tight."""

import itertools
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oarlock
from oarlock import static
from oarlock.graph.dtypes import UINT8
from oarlock.graph.ir.views import Buffer
from oarlock.graph.size_function import SizeFunction
from oarlock.graph.sizes import SizeValues, degree, derive, floor_divide, product, remainder, unknown_size
from oarlock.kernels import arena
from oarlock.kernels.cpu.compiler import CPUExecutable

RANDOM = np.random.default_rng(0)


def python_calls(function):
    calls = itertools.count()
    sys.setprofile(
        lambda frame, event, _: event == "call" and frame.f_code.co_name != "evaluate" and next(calls)
    )
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(calls)


def self_attention(depth):
    """Its buffers grow with the length and with its square. Returns a function that runs and checks it."""
    with static.program_guard(program := static.Program()):
        y = static.data("x", [None, 8])
        for _ in range(depth):
            y = ((y @ y.T).tanh() @ y).tanh()
    executor = static.Executor("cpu")

    def run(length):
        expected = x = RANDOM.normal(size=(length, 8)).astype("float32") / 30
        for _ in range(depth):
            expected = np.tanh(np.tanh(np.float64(expected) @ expected.T) @ expected)
        calls = python_calls(lambda: results.extend(executor.run(program, {"x": x}, [y])))
        assert_allclose(results.pop(), expected, atol=1e-3)
        return calls

    results = []
    return run


def test_a_new_shape_costs_the_same_python_however_long_the_program():
    short, long = self_attention(1), self_attention(12)
    for run in (short, long):
        run(9)
    # The garbage collector adds a few calls now and then.
    assert np.median([*map(long, range(10, 20))]) == np.median([*map(short, range(10, 20))])


def test_the_arena_stays_tight_as_sizes_grow_and_shrink(monkeypatch):
    sizes, bind, run = [], CPUExecutable.__init__, self_attention(2)
    monkeypatch.setattr(
        CPUExecutable, "__init__", lambda *given: sizes.append(given[2].arena_bytes) or bind(*given)
    )
    for length in (2, 30, 900, 400, 2000, 700):
        run(length)
        # One matrix of scores is live, with three narrow ones. The rest is a thread's scratch memory.
        assert sizes[-1] - sizes[0] <= 1.05 * 4 * length * (length + 3 * 8) + 1024


@pytest.mark.parametrize("seed", range(30))
def test_a_stacking_keeps_live_buffers_apart_at_any_other_sizes(seed):
    random, buffers = np.random.default_rng(seed), [Buffer((1,), UINT8) for _ in range(40)]
    spans = {each: sorted(random.integers(0, 25, 2)) for each in buffers}
    events = [
        tuple([each for each in buffers if spans[each][end] == time] for end in (0, 1)) for time in range(25)
    ]
    first, other = ({each: 256 * int(random.integers(1, 50)) for each in buffers} for _ in range(2))
    placed, total = arena.lay_out(events, first.__getitem__)
    for lengths in (first, other):
        offsets = dict.fromkeys([*buffers, None], 0)
        for below, above in arena.stacking(events, placed):
            offsets[above] = max(offsets[above], offsets[below] + lengths[below])
        for one, two in itertools.permutations(buffers, 2):
            if spans[one][0] <= spans[two][0] <= spans[one][1]:
                assert not -lengths[one] < offsets[one] - offsets[two] < lengths[two]
        assert offsets[None] == max(offsets[each] + lengths[each] for each in buffers)
        assert lengths is other or offsets[None] <= total


def test_compiled_sizes_have_the_values_of_the_same_arithmetic_on_integers():
    def sizes(n, m):
        nested = n
        for _ in range(3000):
            nested = derive(max, nested + 1, m)
        return [
            7,
            n * m * n - 3 * m + 1,
            floor_divide(n - 9, 4),
            remainder(n, m),
            derive(min, n + 2**63, m),
            nested,
        ]

    n, m = unknown_size("'); raise"), unknown_size()
    function = SizeFunction(sizes(n, m))
    for given in [(0, 1), (5, 3), (2**40, 2**41)]:
        assert list(function(SizeValues({n.symbol: given[0], m.symbol: given[1]}))) == sizes(*given)


def test_a_new_fed_position_costs_little_more_than_a_repeated_one():
    x, at = static.data("x", [50, 4]), static.data("at", [1], "int64")
    window, executor = oarlock.slice(x, [0], [at], [at + 3]) * 2, static.Executor("cpu")
    values = RANDOM.normal(size=(50, 4)).astype("float32")

    def run(position):
        assert_allclose(
            executor.run(feed={"x": values, "at": [position]}, fetch_list=[window])[0],
            2 * values[position:][:3],
        )

    run(2)
    calls = [python_calls(lambda position=position: run(position)) for position in range(3, 40)]
    assert np.median(calls) < 2 * python_calls(lambda: run(39))


def test_caches_that_must_be_equally_long_share_one_symbol():
    """Each layer of a decoder appends to its own cache, and one mask fits them all."""
    new, caches = static.data("new", [None]), [static.data(f"cache{number}", [None]) for number in range(5)]
    total = sum(oarlock.concat([each, new]) for each in caches)
    (segment,) = static.plan(static.default_main_program(), "cpu", [total]).segments
    assert len({meta.shape for meta in segment.general().input_metas.values()}) == 2
    # A cache of another length is still right where it broadcasts.
    for lengths in ([3] * 5, [3, 3, 0, 3, 3]):
        feed = {each.name: np.ones(length, "float32") for each, length in zip(caches, lengths, strict=True)}
        (value,) = static.Executor("cpu").run(feed={"new": np.ones(1, "float32"), **feed}, fetch_list=[total])
        assert value.tolist() == [5] * 4


def test_a_literal_in_size_arithmetic_is_no_unknown_unless_it_is_fed():
    x, factors = static.data("x", [None, None]), oarlock.assign(np.array([2, 3]))
    filled, executor = oarlock.full(oarlock.shape(x).astype("int64") * factors, 1.0), static.Executor("cpu")
    (segment,) = static.plan(static.default_main_program(), "cpu", [filled]).segments
    assert not segment.read_as_sizes
    feed = {"x": np.ones((4, 5), "float32")}
    assert executor.run(feed=feed, fetch_list=[filled])[0].shape == (8, 15)
    assert executor.run(feed={**feed, factors.name: np.array([1, 2])}, fetch_list=[filled])[0].shape == (
        4,
        10,
    )


def test_a_loop_of_no_iterations_does_not_compute_a_huge_invariant():
    x, limit = static.data("x", [None, 4]), static.data("limit", [], "int64")
    _, result = static.nn.while_loop(
        lambda number, _: number < limit,
        lambda number, value: [number + 1, (x @ x.T).exp() @ value],
        [oarlock.zeros([], "int64"), x],
    )
    (segment,) = static.plan(static.default_main_program(), "cpu", [result]).segments
    outside = [each for kernel in segment.general().main.kernels for each in kernel.writes]
    assert outside and all(degree(product(each.shape)) <= 1 for each in outside)
