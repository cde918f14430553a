"""`profiler.Profiler`: which steps it records, and what it reports."""

import itertools
import json
import types

import numpy as np
import pytest

from oarlock import profiler, static
from oarlock.executor.profiler.events import Recording
from oarlock.profiler import Profiler, ProfilerState, RecordEvent, make_scheduler


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    y, executor = static.data("x", [2]).tanh(), static.Executor(mode="reference")
    yield lambda: executor.run(feed={"x": np.ones(2, "float32")}, fetch_list=[y])
    assert Recording.active is None


def steps_of(trace):
    return [
        int(each["args"]["instance"][5:]) for each in trace["traceEvents"] if each["name"] == "ProfileStep"
    ]


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        (None, [list(range(9))]),
        ((2, 4), [[2, 3]]),
        ([7, 20], [[7, 8]]),
        (make_scheduler(closed=0, ready=1, record=2, repeat=2, skip_first=1), [[2, 3], [5, 6]]),
        (make_scheduler(closed=0, ready=0, record=4), [[0, 1, 2, 3], [4, 5, 6, 7], [8]]),
        (lambda step: ProfilerState.RECORD if step == 1 else ProfilerState.CLOSED, [[1]]),
    ],
)
def test_each_trace_has_the_scheduled_steps(run, scheduler, expected):
    traces = []
    with Profiler(
        scheduler=scheduler, on_trace_ready=lambda done: traces.append(done.profiler_result)
    ) as steps:
        for _ in range(8):
            run()
            steps.step()
        run()
    assert [steps_of(trace.chrome_trace()) for trace in traces] == expected
    calls = [row.calls for trace in traces for row in trace.rows() if row.path == ("ProfileStep", "tanh")]
    assert calls == [len(each) for each in expected]


def test_traces_go_to_a_folder_even_if_the_loop_fails(run, tmp_path):
    with pytest.raises(KeyError), Profiler():
        run()
        raise KeyError
    with Profiler(on_trace_ready=profiler.export_chrome_tracing("a/b", "worker")):
        run()
    for pattern in ("profiler_log/*.json", "a/b/worker_time_*.paddle_trace.json"):
        (path,) = tmp_path.glob(pattern)
        assert "tanh" in {each["name"] for each in json.loads(path.read_text())["traceEvents"]}


def test_events_nest_in_the_summary(run, capsys):
    outer, forgotten = RecordEvent("outer"), RecordEvent("forgotten")
    with RecordEvent("before"), Profiler(targets=[profiler.ProfilerTarget.CPU]) as steps:
        outer.begin()
        forgotten.begin()
        RecordEvent("decorated")(run)()
        outer.end()
        forgotten.end()
        with RecordEvent("later"):
            pass
    paths = [row.path[1:] for row in steps.profiler_result.rows()]
    assert {("outer", "forgotten", "decorated", "tanh"), ("later",)} <= set(paths)
    for op_detail in (True, False):
        steps.summary(sorted_by=profiler.SortedKeys.CPUAvg, op_detail=op_detail)
        printed = capsys.readouterr().out
        assert "sorted by ave" in printed
        assert ("tanh/compute" in printed) == op_detail


def test_timer_only_records_nothing(run, tmp_path, monkeypatch, capsys):
    ticks = itertools.count(step=0.5)
    monkeypatch.setattr(profiler.steps, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks)))
    with Profiler(timer_only=True) as steps:
        assert (steps.step_info(), Recording.active) == ("", None)
        steps.step(num_samples=4)
        steps.step(num_samples=8)
        assert steps.step_info(unit="images") == " batch_cost: 0.50000 s ips: 12.000 images/s"
        steps.step()
        assert steps.step_info() == " batch_cost: 0.50000 s ips: 2.000 steps/s"
    assert capsys.readouterr().out == "3 steps: batch_cost: 0.50000 s ips: 8.000 samples/s\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Profiler(scheduler=(3, 3)), ValueError, "start < end"),
        (lambda: Profiler(scheduler=lambda step: True).start(), TypeError, "must return a ProfilerState"),
        (lambda: Profiler(targets=["CPU"]), TypeError, "ProfilerTarget"),
        (lambda: Profiler(profile_memory=True), NotImplementedError, "static.plan"),
        (lambda: Profiler().step(), RuntimeError, "call start"),
        (lambda: Profiler().export("trace.json"), RuntimeError, "no trace has finished"),
        (lambda: Profiler().summary(time_unit="us"), NotImplementedError, "'ms' only"),
        (lambda: make_scheduler(closed=1, ready=1, record=0), ValueError, "record must be at least 1"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
