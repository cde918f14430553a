"""Random graphs against guard pages. `make soak` also guards the tests elsewhere that are marked `soak`."""

import pytest

from support.guarded_memory import GUARDED_PLACES
from support.random_graph_checks import check_graph
from support.random_graphs import random_graph


@pytest.mark.parametrize("place", GUARDED_PLACES, indirect=True)
@pytest.mark.parametrize("number", range(1000, 1100))
def test_random_graphs(executor, number):
    check_graph(random_graph(number), executor)
