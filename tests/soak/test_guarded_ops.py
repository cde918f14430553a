"""The op table, library kernels, updates and random graphs against guard pages, at each width."""

import pytest
from test_attention import test_attention  # noqa: F401
from test_convolution import (  # noqa: F401
    test_images_large_enough_for_several_tasks_strips_and_blocks,
    test_random_convolutions,
    test_random_poolings,
)
from test_matmul import test_matmul  # noqa: F401
from test_ops import (  # noqa: F401
    test_gradients_with_unknown_sizes,
    test_values_with_known_sizes,
    test_values_with_unknown_sizes,
)
from test_random_graphs import check_graph
from test_scopes import test_a_failed_step_leaves_state_whole  # noqa: F401

import oarlock
from oarlock import static
from support.guarded_memory import SHAPES, guard_pages, vectors_like
from support.random_graphs import random_graph


@pytest.fixture(params=SHAPES)
def executor(request, thread_setting):
    oarlock.set_num_threads(3)
    with vectors_like(request.param), guard_pages():
        yield static.Executor("cpu")


@pytest.mark.parametrize("number", range(1000, 1100))
def test_random_graphs(executor, number):
    check_graph(random_graph(number), executor)
