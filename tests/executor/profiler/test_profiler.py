"""What the profiler records and prints. Nothing here depends on how long anything takes."""

import json
import re
import threading

import numpy as np
import pytest
import shape_tensor

import oarlock
from oarlock import profiler, static

FEED = {"x": np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)}
UP, DOWN = "Memcpy:cpu->simulated:0", "Memcpy:simulated:0->cpu"


def profiled(fetches, mode="reference", place="simulated", runs=3, feed=FEED, **options):
    executor = static.Executor(place, mode)
    expected = executor.run(feed=feed, fetch_list=fetches)
    with profiler.profiler(**options) as profile:
        for _ in range(runs):
            np.testing.assert_equal(executor.run(feed=feed, fetch_list=fetches), expected)
    return profile


def calls(profile):
    return {tuple(name.rpartition("/")[2] for name in row.path): row.calls for row in profile.rows()}


def phases(op, count):
    return {(op, *phase): count for phase in [(), ("prepare_data",), ("infer_shape",), ("compute",)]}


@pytest.fixture
def x():
    return static.data("x", [None, 3])


def test_reference_mode_shows_phases_and_copies_beneath_each_op(x):
    assert calls(profiled([abs(-abs(x))])) == {
        **phases("abs", 6),
        ("abs", "prepare_data", UP): 3,
        **phases("neg", 3),
        ("fetch",): 3,
        ("fetch", DOWN): 3,
    }


def test_casts_are_beneath_the_op_that_needs_them():
    y = oarlock.tanh(static.data("x", [4, 3], "float16"))
    assert calls(profiled([y], place="cpu", feed={"x": FEED["x"].astype("float16")})) == {
        **phases("tanh", 3),
        ("tanh", "prepare_data", "cast"): 3,
        ("tanh", "cast_results"): 3,
        ("tanh", "cast_results", "cast"): 3,
    }


def test_compiled_mode_has_a_row_for_each_fused_kernel(x):
    y = oarlock.tanh(x * x * x)
    assert calls(profiled([y], "compiled")) == {
        ("prepare_data for multiply",): 3,
        ("prepare_data for multiply", UP): 3,
        ("2 multiply + tanh",): 3,
        ("fetch",): 3,
        ("fetch", DOWN): 3,
    }


def test_a_new_shape_shows_as_a_bind(x):
    y, executor = -x, static.Executor("cpu")
    with profiler.profiler() as profile:
        for rows in (4, 4, 2, 4):
            executor.run(feed={"x": FEED["x"][:rows]}, fetch_list=[y])
    assert calls(profile) == {("compile and bind",): 2, ("neg",): 4}


def test_a_branch_is_beneath_its_cond(x, mode):
    y = static.nn.cond(x.max() > 0, lambda: oarlock.exp(x), lambda: oarlock.sin(x))
    found = calls(profiled([y], mode, "cpu"))
    assert found[("cond", "exp") if mode == "compiled" else ("cond", "compute", "exp")] == 3
    assert not any("sin" in path for path in found)


def test_profiling_does_not_change_training(executor, x):
    loss = (static.nn.fc(x, 2, weight_attr=oarlock.nn.initializer.Constant(0.5)) ** 2).mean()
    oarlock.optimizer.Adam(0.1).minimize(loss)

    def train():
        executor.run(static.default_startup_program())
        return [executor.run(feed=FEED, fetch_list=[loss]) for _ in range(3)]

    with profiler.profiler() as profile:
        losses = train()
    assert losses == train()
    assert any("adam" in row.path[0] for row in profile.rows())


def test_tracer_options_hide_phases_or_separate_ops(x):
    first = abs(x)
    second = abs(first)
    assert calls(profiled([second], tracer_option="Default")) == dict.fromkeys(
        [("abs", UP), ("fetch",), ("fetch", DOWN)], 3
    ) | {("abs",): 6}
    separate = calls(profiled([second], tracer_option="AllOpDetail"))
    assert (separate[f"abs({first.name})",], separate[f"abs({second.name})", "compute"]) == (3, 3)


@pytest.mark.parametrize("state", ["All", "CPU", "GPU"])
def test_the_table_has_paddles_columns(x, capsys, state):
    profiled([abs(x)], state=state)
    lines = capsys.readouterr().out.splitlines()
    start = next(number for number, line in enumerate(lines) if line.startswith("Event"))
    clocks = ["CPU Time (Ratio)", "GPU Time (Ratio)"] if state == "All" else []
    assert re.split(r"\s{2,}", lines[start]) == [
        "Event",
        "Calls",
        "Total",
        *clocks,
        "Min.",
        "Max.",
        "Ave.",
        "Ratio.",
    ]
    names = ["thread0::abs", "  abs/prepare_data", f"    {UP}", "  abs/infer_shape", "  abs/compute"]
    assert [re.match(r" *\S+", line)[0] for line in lines[start + 1 : start + 6]] == names


@pytest.mark.parametrize("key", ["calls", "total", "max", "min", "ave"])
def test_rows_are_sorted_at_every_level_and_add_up(x, key):
    rows = profiled([oarlock.exp(abs(-abs(x)))]).rows(key)
    for parent in {row.path[:-1] for row in rows}:
        values = [getattr(row, key) for row in rows if row.path[:-1] == parent]
        assert values == sorted(values, reverse=True)
    assert sum(row.ratio for row in rows if len(row.path) == 1) == pytest.approx(1)
    for row in rows:
        assert row.total == pytest.approx(row.cpu + row.gpu) == pytest.approx(row.ave * row.calls)


def test_the_chrome_trace_nests_phases_in_their_op(x, tmp_path):
    profiled([abs(x)], runs=1, profile_path=tmp_path / "trace.json")
    spans = {each["name"]: each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert list(spans) == ["abs", "prepare_data", UP, "infer_shape", "compute", "fetch", DOWN]
    outer, inner = spans["abs"], spans["compute"]
    assert outer["ts"] <= inner["ts"] <= inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]
    assert {each["ph"] for each in spans.values()} == {"X"}
    assert "test_profiler.py:" in outer["args"]["source"]


def test_start_reset_and_stop(x):
    y, executor = abs(x), static.Executor("cpu", "reference")
    profiler.start_profiler("CPU")
    try:
        executor.run(feed=FEED, fetch_list=[y])
        profiler.reset_profiler()
        executor.run(feed=FEED, fetch_list=[y])
        with pytest.raises(RuntimeError, match="already running"):
            profiler.start_profiler("CPU")
    finally:
        profile = profiler.stop_profiler("total")
    executor.run(feed=FEED, fetch_list=[y])
    assert calls(profile) == phases("abs", 1)
    with pytest.raises(RuntimeError, match="not running"):
        profiler.stop_profiler()


def test_each_thread_has_rows_of_its_own(x):
    arguments = (static.default_main_program(), FEED, [abs(x)])
    executor = static.Executor("cpu", "reference")
    with profiler.profiler(tracer_option="Default") as profile:
        threads = [threading.Thread(target=executor.run, args=arguments) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [(row.thread, row.path, row.calls) for row in profile.rows()] == [
        (0, ("abs",), 1),
        (1, ("abs",), 1),
    ]


def test_a_failing_run_is_reported_and_stops_the_profiler(x, mode):
    y = oarlock.gather(x, oarlock.to_tensor([9]))
    with pytest.raises(IndexError), profiler.profiler() as profile:
        static.Executor("cpu", mode).run(feed=FEED, fetch_list=[y])
    assert calls(profile)["gather",] == 1
    with profiler.profiler() as empty:
        pass
    assert empty.rows() == []


@pytest.mark.parametrize("argument", ["state", "sorted_key", "tracer_option", "profile_path"])
def test_a_bad_argument_is_refused_before_anything_runs(argument):
    with pytest.raises((ValueError, FileNotFoundError), match="no/such"):
        profiler.profiler(**{argument: "no/such"}).__enter__()


@pytest.mark.parametrize(("fill", "round_trips"), [("naive_fill", 1), ("fill_constant", 0)])
def test_the_shape_tensor_sample_shows_the_round_trip_and_then_none(device, mode, fill, round_trips):
    profile, gradient = shape_tensor.profile(fill, device, mode, steps=5)
    np.testing.assert_array_equal(gradient.ravel(), np.repeat([-1, 1], gradient.size // 2))
    copies = {path: count for path, count in calls(profile).items() if "Memcpy" in path[-1]}
    beneath_fill = {path[1:]: count for path, count in copies.items() if fill in path[0]}
    expected = {("prepare_data", f"Memcpy:cpu->{device}"): 5, ("compute", f"Memcpy:{device}->cpu"): 5}
    assert beneath_fill == (expected if round_trips else {})
    assert sum(copies.values()) == 5 * 2 * (1 + round_trips)
