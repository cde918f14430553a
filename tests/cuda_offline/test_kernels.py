"""The op table, the random graphs and the samples on generated CUDA kernels, with no GPU.

Tests elsewhere that are marked `cuda_offline` run on the emulated GPU too.
"""

import signal

import numpy as np
import pytest
import shape_tensor
import train_digits

import oarlock
from oarlock import static
from support.emulated_gpu.emulated_cupy import Stream
from support.op_table.checks import check_values, each_row_and_dtype
from support.random_graph_checks import check_graph, check_replay
from support.random_graphs import random_graph


def is_telling(row, dtype):
    """What is left out gets the code of a dtype that is checked, but for a type's name or a cast."""
    return (
        dtype == row.dtypes[0] or "cast" in row.name or dtype not in ("bfloat16", "int32", "int16", "uint8")
    )


@each_row_and_dtype(is_telling)
def test_values_in_each_dtype(executor, row, dtype):
    check_values(executor, row, row.cases_for(dtype), dtype, unknown_sizes=True)
    if specials := row.specials(dtype):
        check_values(executor, row, specials, dtype, unknown_sizes=True, special=True)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(executor, seed):
    graph = random_graph(seed)
    check_graph(graph, executor)
    check_replay(graph, executor)


def test_the_digits_sample_learns_as_it_does_on_the_cpu(place):
    accuracies = []
    for each in (place, oarlock.CPUPlace()):
        with static.scope_guard(static.Scope()):
            accuracies.append(train_digits.train(each, "compiled", epochs=1))
    assert accuracies[0] > 0.7
    np.testing.assert_allclose(*accuracies, atol=0.005)


@pytest.mark.parametrize(("fill", "copies"), [("naive_fill", 2), ("fill_constant", 1)])
def test_the_shape_tensor_sample_profiles_generated_kernels(place, fill, copies):
    counts = oarlock.DeviceContextPool.instance().get(place).copies
    before = counts.to_device
    _, gradient = shape_tensor.profile(fill, place, "compiled", steps=2)
    assert counts.to_device - before == 3 * copies
    np.testing.assert_array_equal(gradient.ravel(), np.sign(np.linspace(-1, 1, gradient.size)))


def test_an_interrupt_between_two_launches_leaves_a_whole_step(executor, monkeypatch):
    weights = [static.create_global_var([size], 0.0, "float32", persistable=True) for size in (2, 3)]
    for weight in weights:
        oarlock.assign(weight + 1, output=weight)
    executor.run(static.default_startup_program())
    issue = Stream.issue

    def interrupt_after_a_kernel(stream, work):
        issue(stream, work)
        if "Function" in work.__qualname__:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Stream, "issue", interrupt_after_a_kernel)
    with pytest.raises(KeyboardInterrupt):
        executor.run()
    assert [np.array(static.global_scope().find_var(each.name).get_tensor())[0] for each in weights] == [1, 1]
