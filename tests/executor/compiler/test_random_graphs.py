"""Compiled mode against reference mode, on random programs.

For a long search: run this file with `--random-graphs 5000 --first-seed 1000`.
"""

import numpy as np

import oarlock
from oarlock.static import Executor
from support.random_graphs import random_graph
from support.rounding_bounds import difference_bounds, temporaries


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first = metafunc.config.getoption("first_seed")
        metafunc.parametrize("seed", range(first, first + metafunc.config.getoption("random_graphs")))


def expectations(graph):
    """For each run: the values of the fetches and then of the state, each with its name and its bound."""
    executor = Executor(oarlock.CPUPlace(), mode="reference")
    scope, state_bounds = graph.start(executor), {}
    names = [variable.name for variable in temporaries(graph.program)]
    for feed in graph.feeds:
        values = feed | graph.state(scope)
        values |= zip(names, executor.run(graph.program, feed, names, scope=scope), strict=True)
        bounds = difference_bounds(graph.program, values, state_bounds)
        values |= graph.state(scope)
        state_bounds = {name: bounds.get(name, 0) for name in graph.initial_state}
        wanted = [*(variable.name for variable in graph.fetches), *graph.initial_state]
        yield [(name, values[name], bounds.get(name, 0)) for name in wanted]


def check_graph(graph, executor):
    scope = graph.start(executor)
    for run, (feed, expected) in enumerate(zip(graph.feeds, expectations(graph), strict=True)):
        fed = {name: array.copy() for name, array in feed.items()}
        results = [
            *executor.run(graph.program, fed, graph.fetches, scope=scope),
            *graph.state(scope).values(),
        ]
        for result, (name, value, bound) in zip(results, expected, strict=True):
            where = f"{name} in run {run}"
            assert (result.dtype, result.shape) == (value.dtype, value.shape), where
            if np.isfinite(bound):
                np.testing.assert_allclose(result, value, rtol=0, atol=bound, err_msg=where)
        for name, array in feed.items():
            np.testing.assert_array_equal(fed[name], array, err_msg=f"feed {name} was written in run {run}")


def test_compiled_agrees_with_reference(place, seed):
    graph = random_graph(seed)
    try:
        check_graph(graph, Executor(place, mode="compiled"))
        check_replay(graph, Executor(place, mode="compiled"))
    except Exception as error:
        error.add_note(f"seed {seed}; repeat it with --first-seed {seed} --random-graphs 1\n{graph}")
        raise


def check_replay(graph, executor):
    """A GPU captures the second run of a binding, so later ones must repeat the first."""
    scope, feed = graph.start(executor), graph.feeds[0]
    tensors = {name: scope.find_var(name).get_tensor() for name in graph.initial_state}
    runs = []
    for _ in range(3):
        runs.append(
            [*executor.run(graph.program, feed, graph.fetches, scope=scope), *graph.state(scope).values()]
        )
        for name, tensor in tensors.items():
            # In place, since state at a new address would start a new capture.
            context = oarlock.DeviceContextPool.instance().get(tensor.place)
            tensor.array[...] = context.to_device(np.asarray(graph.initial_state[name]))
    for first, last in zip(runs[0], runs[-1], strict=True):
        # Atomic additions may come in another order.
        np.testing.assert_allclose(
            last, first, rtol=1e-4, atol=1e-5 * np.abs(first[np.isfinite(first)]).max(initial=0)
        )


def test_a_seed_names_one_graph():
    assert str(random_graph(5)) == str(random_graph(5)) != str(random_graph(6))


def test_the_bounds_are_tight_enough_to_expose_a_wrong_value():
    tight = [
        bound <= 0.01 * np.abs(value).max()
        for seed in range(40)
        for expected in expectations(random_graph(seed))
        for _, value, bound in expected
        if np.isfinite(value).all() and value.any()
    ]
    assert np.mean(tight) > 0.9
