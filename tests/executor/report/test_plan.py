"""What a plan says about itself: its steps, its transforms and its memory."""

import re
import tracemalloc

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph import builder
from oarlock.graph.definition import OpDefinition, define_op
from oarlock.kernels.registry import register_kernel
from support.random_graphs import random_graph


@define_op
class HostOnly(OpDefinition):
    name = "plan_test_host_only"

    def infer_meta(self, x):
        return x


@register_kernel(HostOnly.name, "cpu")
def host_only(context, out, x):
    return x + 1


def plan_for(place, *fetches, **options):
    return static.plan(static.default_main_program(), place, fetch_list=list(fetches), **options)


def section(plan, heading):
    """The rows under a heading, each with single spaces and without the source lines."""
    rows = re.search(rf"(?m)^{heading}:.*((?:\n .*)*)", str(plan))[1].splitlines()[1:]
    return [" ".join(re.sub(r"test_plan\.py:[\d,]+", "", row).split()) for row in rows]


def test_the_report_of_a_small_network_for_a_gpu():
    x = static.data("x", [None, 64], "float32")
    hidden = static.nn.fc(x, 32, activation="relu")
    result = hidden + oarlock.full(oarlock.shape(hidden), 0.5)
    plan = plan_for("gpu", result)
    assert str(plan).startswith("plan for gpu:0, compiled mode\n  feed   x: float32[x.0, 64]\n")
    assert section(plan, "steps") == [
        "1 copy x, cpu -> gpu:0",
        "2 segment on gpu:0: 6 ops in 2 kernels, arena 128*x.0 B",
        "2.1 matmul fc_0 gpu float32 float32[x.0, 32]",
        "2.2 2 add + relu fc_0 gpu float32 float32[x.0, 32]",
        "worked out on the host, once for each set of shapes: shape",
        "inlined constants: fill_constant",
        f"3 copy {result.name}, gpu:0 -> cpu",
    ]
    assert section(plan, "transforms") == [
        "1 x fc_0 place cpu -> gpu:0 256*x.0 B for matmul.X: the kernel runs on gpu:0",
        f"3 {result.name} place gpu:0 -> cpu 128*x.0 B for fetch: it is fetched",
    ]
    assert section(plan, "transforms avoided") == [
        f"{hidden.name} place gpu:0 -> cpu 128*x.0 B for shape.Input: only its shape and dtype are read",
        "shape_0.tmp_0 place cpu -> gpu:0 16 B for fill_constant.ShapeTensor: it is read on the host",
    ]
    assert "CPU fallbacks: none\nnot compiled: none" in str(plan)
    assert str(plan).isascii()


def test_a_kernel_names_the_users_line_but_not_its_folder():
    result = oarlock.tanh(static.data("x", [4], "float32"))
    assert f"  test_plan.py:{result.op.source.line}  " in str(plan_for("cpu", result))


def test_shapes_turn_symbols_into_sizes():
    result = oarlock.tanh(static.data("x", [None, 64], "float32"))
    plan = plan_for("gpu", result, shapes={"x": (100, 64)})
    assert "x.0" not in str(plan)
    assert section(plan, "transforms")[0].startswith("1 x place cpu -> gpu:0 25.0 KiB")


def test_the_size_of_a_transform_is_left_as_a_product():
    x = static.data("x", [None, None, 2], "float32")
    assert " 8*x.0*(2*x.1) B " in section(plan_for("gpu", oarlock.concat([x, x], axis=1)), "transforms")[1]


def test_a_constant_that_is_a_result_keeps_its_name():
    assert section(plan_for("cpu", oarlock.full([8], 2.0)), "steps")[1].startswith("1.1 fill_constant cpu")


def test_reference_mode_lists_each_op_with_its_kernel_key_and_each_cast():
    result = oarlock.exp(static.data("x", [None], "float16"))
    plan = plan_for("cpu", result, mode="reference")
    assert section(plan, "steps")[1] == f"2 exp cpu float32 {result.name}: float32[x.0]"
    assert section(plan, "transforms") == [
        "1 x dtype float16 -> float32 2*x.0 B for exp.X: there is no float16 kernel",
        f"3 {result.name} dtype float32 -> float16 4*x.0 B for exp.Out: there is no float16 kernel",
    ]


def test_a_fallback_and_an_uncompiled_op_give_their_reasons():
    result = builder.apply(HostOnly.name, oarlock.tanh(static.data("x", [None], "float32")))
    plan = plan_for("gpu", result)
    assert section(plan, "steps")[-1].startswith(f"4 {HostOnly.name} (CPU fallback) cpu float32")
    assert section(plan, "CPU fallbacks") == [f"4 {HostOnly.name} it has no kernel for gpu float32"]
    assert section(plan, "not compiled") == [f"4 {HostOnly.name} it has only a reference kernel"]
    with pytest.raises(RuntimeError, match="falls back to the CPU"):
        plan_for("gpu", result, strict=True)


def test_a_device_guard_is_named_as_the_reason_for_a_host_kernel():
    with static.device_guard("cpu"):
        result = oarlock.tanh(static.data("x", [None], "float32"))
    assert section(plan_for("gpu", result), "steps")[1].startswith("1.1 tanh (device_guard) cpu float32")
    assert "device_guard" not in str(plan_for("cpu", result))


def test_owned_blocks_are_listed_under_their_op():
    x, flag = static.data("x", [None, 3], "float32"), static.data("flag", [], "bool")
    result = static.nn.cond(flag, lambda: oarlock.exp(x), lambda: x)
    assert section(plan_for("cpu", result), "steps") == [
        "1 segment on cpu: 1 op in 4 kernels, arena 256 B",
        "1.1 copy cpu int64[]",
        "1.2 cond cpu float32[x.0, 3]",
        "true_block:",
        "1.2.1 exp cpu float32 float32[x.0, 3]",
        "false_block:",
        "1.2.2 copy cpu float32[x.0, 3]",
    ]


def test_a_branch_that_the_host_drives_says_why():
    x, flag = static.data("x", [None, 3], "float32"), static.data("flag", [], "bool")
    result = static.nn.cond(flag, lambda: oarlock.concat([x, x]), lambda: x)
    assert section(plan_for("cpu", result), "steps")[1:] == [
        "driven by the host, since the sizes that it yields can vary",
        "true_block:",
        "1.1 segment on cpu: 1 op in 2 kernels",
        "1.1.1 concat cpu float32 float32[2*x.0, 3]",
        "1.1.2 concat cpu float32 float32[2*x.0, 3]",
        "false_block: no steps",
    ]


def test_a_size_that_depends_on_data_is_named_after_its_variable():
    x, flag = static.data("x", [None], "float32"), static.data("flag", [], "bool")
    result = static.nn.cond(flag, lambda: x, lambda: oarlock.concat([x, x]))
    assert f"{result.name}: float32[{result.name}.0]" in str(plan_for("cpu", result))


def test_every_symbol_comes_from_a_feed_across_segments():
    x, y = static.data("x", [None, 4], "float32"), static.data("y", [None, 4], "float32")
    shape = static.data("size", [2], "int64")
    with static.device_guard("cpu"):
        middle = oarlock.tanh(x * y)
    result = (middle @ middle.T).sum() + oarlock.rand(shape)
    plan = plan_for("gpu", result)
    symbols = {factor.name for factors in plan.peak_bytes.terms for factor in factors}
    assert symbols == {"x.0", "size[0]", "size[1]"}
    assert "broadcast" not in str(plan)


def test_memory_is_state_and_arena_and_live_arrays():
    x = static.data("x", [None, 64], "float32")
    result = static.nn.fc(static.nn.fc(x, 128, activation="relu"), 8)
    # Each matrix is kept only in packed form, with room for the widest panel.
    state = 4 * (128 + 8) + 4 * (64 * (128 + 64) + 128 * (8 + 64))
    plan = plan_for("cpu", result, shapes={"x": (10, 64)})
    assert plan.memory == {oarlock.CPUPlace(): (state, 4 * 10 * 128, 4 * 10 * (64 + 8))}
    assert [row for row in section(plan, "peak memory") if "%" not in row] == [
        "cpu 92.3 KiB",
        "state 84.5 KiB",
        "arena 5.0 KiB, fullest at 1.3",
        "arrays 2.8 KiB",
    ]
    assert plan.peak_bytes == state + 4 * 10 * (128 + 64 + 8)
    assert str(plan_for("cpu", result).peak_bytes) == f"800*x.0+{state}"


def test_memory_is_counted_for_each_place_and_dead_arrays_are_not():
    result = static.data("x", [1000], "float32")
    for _ in range(5):
        result = oarlock.tanh(result)
    memory = plan_for("gpu", result, mode="reference").memory
    assert {str(place): each.peak for place, each in memory.items()} == {"gpu:0": 8000, "cpu": 8000}


def test_state_that_is_updated_in_place_is_counted_once():
    weight = static.create_parameter([1000], "float32")
    oarlock.optimizer.SGD(0.1).minimize((weight * static.data("x", [1000], "float32")).sum())
    (memory,) = plan_for("cpu").memory.values()
    assert (memory.state // 1000, memory.arrays) == (4, 4000)


def test_a_branch_adds_its_own_peak():
    x, flag = static.data("x", [1000], "float32"), static.data("flag", [], "bool")
    result = static.nn.cond(flag, lambda: oarlock.concat([x, x, x]).sum(), lambda: x.sum())
    assert plan_for("cpu", result, mode="reference").peak_bytes == 4001 + 12000 + 4


def test_the_peak_is_what_a_reference_run_allocates():
    x = static.data("x", [500, 500], "float32")
    # Unlike most reference kernels, this one makes no temporary of its own.
    first = result = builder.apply(HostOnly.name, x)
    for _ in range(4):
        result = builder.apply(HostOnly.name, result)
    executor, feed = static.Executor("cpu", mode="reference"), {"x": np.ones((500, 500), "float32")}
    executor.run(feed=feed, fetch_list=[first, result])
    tracemalloc.start()
    try:
        executor.run(feed=feed, fetch_list=[first, result])
        allocated = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    peak = plan_for("cpu", first, result, mode="reference").peak_bytes
    assert peak == pytest.approx(allocated + feed["x"].nbytes, rel=0.02)


def test_a_long_chain_of_derived_sizes_is_reported():
    result = static.data("x", [None], "float32")
    for _ in range(600):
        result = result[1:]
    assert section(plan_for("cpu", result), "steps")[0].startswith("1 segment on cpu: 600 ops in 1 kernel")


@pytest.mark.parametrize("seed", range(20))
def test_each_transform_of_a_random_program_is_reported_with_its_step(seed, mode):
    graph = random_graph(seed)
    plan = static.plan(graph.program, "gpu", graph.fetches, mode=mode)
    rows = [row for row in section(plan, "transforms") if re.match(r"[\d.]+ \S+ (place|dtype|layout) ", row)]
    assert len(rows) == len(plan.transforms) > 0
    assert not re.search(r"@(gpu|cpu)|\?", str(plan))
