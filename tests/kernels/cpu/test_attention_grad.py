"""The CPU's kernel for attention's gradient: row blocks, parts, masks, strides and memory."""

import itertools

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.builder import append_op
from oarlock.kernels.cpu.runtime import tasks
from support.attention_checks import check, check_gradient, normal, operands


def edges_of_blocks(executor):
    lengths = itertools.product((0, 1, 7, 145), (0, 1, 16, 33, 300))
    check_gradient(executor, [operands(*each) for each in lengths])
    check_gradient(executor, [operands(5, 5, batch=(0,))])


def head_sizes(executor):
    for size, width in ((1, 1), (24, 24), (64, 70), (600, 3)):
        check_gradient(executor, [operands(29, 270, size, width)], scale=size**-0.5)


def members_in_parts(executor):
    """There are fewer members than threads, or a number that the threads do not divide."""
    cases = [operands(queries, 330, batch=(members,)) for members, queries in ((1, 700), (2, 500), (4, 290))]
    check_gradient(executor, cases, is_causal=True)


def masks(executor):
    distance = np.arange(200)[:, None] - np.arange(330)
    seen = [distance >= 0, abs(distance) < 3, np.arange(330)[None] < 70, distance > 20]
    added = [np.where(each, 0, fill).astype("float32") for each in seen[:3] for fill in (-np.inf, -1e4, -3.0)]
    # Queries that see no key weigh all keys alike, or have weights of NaN.
    added += [np.where(seen[3], 0, fill).astype("float32") for fill in (np.finfo("float32").min, -np.inf)]
    check_gradient(executor, [[*operands(200, 330, batch=()), each] for each in added])
    check_gradient(executor, [[*operands(200, 330, batch=()), added[-1]]], zeroes_nan=True)
    for fill in (-np.inf, -1e4, 0.5):
        cases = [[*operands(200, 330, batch=()), each] for each in seen]
        check_gradient(executor, cases, lambda *x: (*x[:4], None, x[4]), fill=fill)


def hidden_keys_that_are_not_finite(executor):
    """They reach the gradients, as they do through the small ops."""
    cases = []
    for operand in range(3):
        cases.append(arrays := operands(30, 200))
        arrays[operand][0, (3, 150, 190)[operand], 2] = np.nan
    check_gradient(executor, cases, is_causal=True)


def strided_operands(executor):
    def heads(*arrays):
        grad, query, key, value = (each.transpose([0, 2, 1, 3]) for each in arrays)
        return grad[..., ::-1], query[..., ::2], key[:, :1, ::-1], value

    check_gradient(executor, [normal((2, 37, 3, 16), (2, 70, 3, 8), (2, 70, 3, 19))], heads)


each_scenario = pytest.mark.parametrize(
    "scenario",
    [edges_of_blocks, head_sizes, members_in_parts, masks, hidden_keys_that_are_not_finite, strided_operands],
)


@pytest.mark.parametrize("place", ["gpu"], indirect=True)
@each_scenario
def test_the_gradient_on_a_gpu(place, scenario):
    scenario(static.Executor(place))


@each_scenario
@pytest.mark.arm
def test_the_gradient_on_each_cpu_target(cpu_target, thread_setting, scenario):
    oarlock.set_num_threads(3)
    scenario(static.Executor("cpu"))


@pytest.mark.parametrize("threads", [1, 7])
def test_long_tasks_are_cut_into_calls(monkeypatch, thread_setting, threads):
    monkeypatch.setattr(tasks, "MOST_CYCLES_FOR_A_CALL", 100_000)
    oarlock.set_num_threads(threads)
    cases = [operands(1601, 100, batch=(1,)), operands(301, 303, batch=(3,))]
    check(static.Executor("cpu"), cases, around=lambda attend, *x: attend(*x, is_causal=True))
    check_gradient(static.Executor("cpu"), cases, is_causal=True)


def test_one_head_in_parts_gives_the_same_bits_in_every_run(thread_setting):
    oarlock.set_num_threads(4)
    x, (values,) = static.data("x", [600, 8]), normal((600, 8))
    results, run = append_op("attention_grad", [x] * 4, {"scale": 0.5}).outputs, static.Executor("cpu").run
    first, *others = (np.stack(run(feed={"x": values}, fetch_list=results)) for _ in range(5))
    for other in others:
        np.testing.assert_array_equal(other, first)
