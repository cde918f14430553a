"""Compiled mode against reference mode, on random programs.

For a long search: run this file with `--random-graphs 5000 --first-seed 1000`.
"""

import numpy as np
import pytest

from oarlock.static import Executor
from support.random_graph_checks import check_failed_steps, check_graph, check_replay, expectations
from support.random_graphs import random_graph
from support.rotation import has_kernels_of_its_own


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first = metafunc.config.getoption("first_seed")
        metafunc.parametrize("seed", range(first, first + metafunc.config.getoption("random_graphs")))


@pytest.mark.rotated(always=lambda place, seed, **_: has_kernels_of_its_own(place) and seed < 40)
@pytest.mark.parametrize("writes_windows", [False, True], ids=["plain", "windows"])
def test_compiled_agrees_with_reference(place, seed, writes_windows):
    graph = random_graph(seed, writes_windows)
    try:
        check_graph(graph, Executor(place, mode="compiled"))
        check_replay(graph, Executor(place, mode="compiled"))
        check_failed_steps(graph, Executor(place, mode="compiled"))
    except Exception as error:
        error.add_note(f"seed {seed}; repeat it with --first-seed {seed} --random-graphs 1\n{graph}")
        raise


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
