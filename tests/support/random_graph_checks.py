"""Checks an executor's results for a random graph against reference mode on the CPU."""

import numpy as np

import oarlock
from oarlock.static import Executor
from support.rounding_bounds import difference_bounds, temporaries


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


def check_failed_steps(graph, executor):
    """Each fed index in turn is out of range. If the step then fails, the state must be as it was."""
    scope, feed = graph.start(executor), graph.feeds[0]
    for name in (name for name, array in feed.items() if name.startswith("index") and array.size):
        before, bad = graph.state(scope), feed[name].copy()
        bad.flat[-1] = 10**6
        try:
            executor.run(graph.program, feed | {name: bad}, graph.fetches, scope=scope)
        except IndexError:
            for each, value in graph.state(scope).items():
                np.testing.assert_array_equal(value, before[each], err_msg=f"{each} after a bad {name}")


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
