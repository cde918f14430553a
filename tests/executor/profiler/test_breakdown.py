"""Time by layer and by kernel. FLOPs and bytes are checked against the textbook's formulas."""

import itertools
import json
import types

import numpy as np
import pytest

import oarlock
from oarlock import nn, profiler, static
from oarlock.executor.profiler import events, work
from oarlock.nn import functional


@pytest.fixture
def measure(place, mode):
    def run(fetches, *feeds, state="All"):
        executor = static.Executor(place, mode)
        executor.run(static.default_startup_program())
        with profiler.profiler(state) as profile:
            for feed in feeds:
                executor.run(feed=feed, fetch_list=fetches)
        return profile

    return run


@pytest.fixture
def ticking(monkeypatch):
    """A clock that moves by 1 ms each time it is read, so that each kernel takes exactly that long."""
    ticks = itertools.count()
    monkeypatch.setattr(events, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks) / 1000))


def ones(dtype="float32", **shapes):
    return {name: np.ones(shape, dtype) for name, shape in shapes.items()}


def declared(feed):
    return [static.data(name, [None, *array.shape[1:]], array.dtype) for name, array in feed.items()]


def flops(profile):
    return sum(row.flops for row in profile.kernel_rows())


def row_of(profile, op):
    (row,) = (row for row in profile.kernel_rows() if row.name.split(" + ")[0] == op)
    return row


def profile_on_host(fetches, feed, mode="compiled", runs=1):
    executor = static.Executor("cpu", mode)
    executor.run(static.default_startup_program())
    with profiler.profiler("CPU") as profile:
        for _ in range(runs):
            executor.run(feed=feed, fetch_list=fetches)
    return profile


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize(
    ("left", "right", "transposes", "multiply_adds"),
    [
        ((5, 7), (7, 3), {}, 5 * 7 * 3),
        ((2, 5, 7), (7, 3), {}, 2 * 5 * 7 * 3),
        ((2, 7, 5), (2, 3, 7), {"transpose_x": True, "transpose_y": True}, 2 * 5 * 7 * 3),
        ((5, 7), (7,), {}, 5 * 7),
    ],
)
def test_a_matmul_moves_its_three_tensors_once(measure, dtype, left, right, transposes, multiply_adds):
    feed = ones(dtype, a=left, b=right)
    product = oarlock.matmul(
        *(static.data(name, each.shape, dtype) for name, each in feed.items()), **transposes
    )
    row = row_of(measure([product], feed, feed), "matmul")
    elements = np.prod(left) + np.prod(right) + np.prod(product.shape)
    assert (row.calls, row.flops, row.bytes) == (
        2,
        4 * multiply_adds,
        2 * elements * np.dtype(dtype).itemsize,
    )
    assert row.flops_per_second == pytest.approx(1000 * row.flops / row.total)
    assert row.bytes_per_second == pytest.approx(1000 * row.bytes / row.total)
    assert row.shapes[0][-2:] == ((5, 5), (7, 7))


def test_an_epilogue_and_a_packed_weight_add_no_traffic():
    y = functional.relu(nn.Linear(70, 30)(static.data("x", [None, 70])))
    (row,) = profile_on_host([y], ones(x=(50, 70))).kernel_rows()
    assert (row.name, row.flops) == ("matmul + add + relu", 2 * 50 * 70 * 30)
    assert row.bytes == 4 * (50 * 70 + 70 * 30 + 30 + 50 * 30)


def test_fusion_saves_the_bytes_of_what_lies_between_ops(measure, mode):
    feed = ones(x=(6, 10), row=(10,))
    x, row = static.data("x", [None, 10]), static.data("row", [10])
    rows = measure([oarlock.exp(x * row).sum(1)], feed).kernel_rows()
    between = 0 if mode == "compiled" else 4 * 60
    assert sum(each.bytes for each in rows) == 4 * (60 + 10 + 6 + between)
    assert not any(each.flops for each in rows)


def test_a_look_up_reads_only_its_rows(measure):
    feed = ones("int64", ids=(6,))
    rows = measure([nn.Embedding(1000, 16)(*declared(feed))], feed).kernel_rows()
    # The indices are read, and a check of them may also write and read them once.
    assert sum(each.bytes for each in rows) - 2 * 4 * 6 * 16 in (8 * 6, 3 * 8 * 6)


def test_a_slice_reads_only_its_window(measure):
    feed = ones(x=(100, 8))
    (x,) = declared(feed)
    assert sum(row.bytes for row in measure([x[10:13]], feed).kernel_rows()) == 2 * 4 * 3 * 8


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 2), (1, 8), (2, 8)])
def test_a_convolution_and_each_of_its_gradients_cost_the_same(measure, mode, stride, groups):
    feed = ones(x=(2, 8, 12, 12))
    (x,) = declared(feed)
    x.stop_gradient = False
    convolution = nn.Conv2D(8, 8, 3, stride, padding=1, groups=groups, bias_attr=False)
    loss = (convolution(x) ** 2).sum()
    rows = measure(static.gradients([loss], [x, convolution.weight]), feed).kernel_rows()
    expected = 2 * (2 * 8 * (12 // stride) ** 2) * (3 * 3 * 8 // groups)
    found = {row.main_op: row.flops for row in rows if row.flops}
    assert found == dict.fromkeys(["conv2d", "conv2d_input_grad", "conv2d_filter_grad"], expected)


def test_attention_costs_its_two_matmuls(measure):
    feed = ones(query=(2, 5, 3, 8), key=(2, 7, 3, 8), value=(2, 7, 3, 8))
    profile = measure([functional.scaled_dot_product_attention(*declared(feed))], feed)
    assert flops(profile) == 2 * 2 * (2 * 3 * 5 * 7 * 8)


def test_sizes_that_vary_are_summed_and_shown_as_a_range(measure):
    y = nn.Linear(8, 4, bias_attr=False)(static.data("x", [None, 8]))
    profile = measure([y], *(ones(x=(rows, 8)) for rows in (9, 1, 30, 9)))
    row = row_of(profile, "matmul")
    assert (row.calls, row.flops, row.bytes) == (4, 2 * 49 * 8 * 4, 4 * (49 * 12 + 4 * 32))
    assert "[1..30, 8] [8, 4]" in profile.breakdown()


class Recurrence(nn.Layer):
    def __init__(self):
        super().__init__()
        self.cell, self.taken, self.skipped = nn.Linear(4, 4), nn.Linear(4, 6), nn.Linear(4, 6)

    def forward(self, x, steps):
        start = [oarlock.zeros([], "int64"), x]
        _, x = static.nn.while_loop(lambda i, _: i < steps, lambda i, h: [i + 1, self.cell(h).tanh()], start)
        return static.nn.cond(steps > 0, lambda: self.taken(x), lambda: self.skipped(x))


def test_loops_and_branches_count_what_ran(measure):
    y = Recurrence()(static.data("x", [3, 4]), static.data("steps", [], "int64"))
    profile = measure([y], ones(x=(3, 4)) | {"steps": np.array(5)})
    found = {row.path: row.flops for row in profile.layer_rows()}
    assert found == {(): 5 * 96 + 144, ("cell",): 5 * 2 * 3 * 4 * 4, ("taken",): 2 * 3 * 4 * 6}


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32, bias_attr=False), nn.Linear(32, 8, bias_attr=False)

    def forward(self, x):
        return self.down(self.up(x))


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block(), Block()), nn.Linear(8, 2, bias_attr=False)

    def forward(self, x):
        return self.head(self.blocks(x))


def test_repeated_layers_fold_and_phases_are_told_apart(measure):
    feed = ones(x=(5, 8))
    loss = Model()(*declared(feed)).mean()
    oarlock.optimizer.Adam().minimize(loss)
    profile = measure([loss], feed)
    rows, each = {row.path: row for row in profile.layer_rows()}, 2 * 5 * 8 * 32
    # The first layer's input needs no gradient.
    assert {path: row.flops for path, row in rows.items()} == {
        (): 17 * each + 3 * 160,
        ("blocks",): 17 * each,
        ("blocks", "*"): 17 * each,
        ("blocks", "*", "up"): 8 * each,
        ("blocks", "*", "down"): 9 * each,
        ("head",): 3 * 160,
    }
    assert sorted(rows["blocks", "*", "up"].layers) == ["blocks.0.up", "blocks.1.up", "blocks.2.up"]
    for path, row in rows.items():
        inside = sum(child.total for child in rows.values() if child.path and child.path[:-1] == path)
        assert (
            row.total
            == pytest.approx(row.own + inside)
            == pytest.approx(row.forward + row.backward + row.update)
        )
        assert min(row.forward, row.backward, row.update) > 0
    by_phase = dict.fromkeys(["forward", "backward", "update"], 0)
    for row in profile.kernel_rows():
        by_phase[row.phase] += row.flops
    assert by_phase == {"forward": 6 * each + 160, "backward": 11 * each + 320, "update": 0}
    own = {row.path: row.own for row in profile.layer_rows(fold=False) if row.own}
    assert profile.layers() == pytest.approx(own) and ("blocks", "2", "up") in own


@pytest.mark.usefixtures("ticking")
def test_the_tables_as_text(mode):
    feed = ones(x=(5000, 8))
    profile = profile_on_host([Model()(*declared(feed))], feed, mode, runs=2)
    _, _, _, layers, _, kernels = profile.breakdown(runs=2).split("\n\n")
    assert layers.splitlines()[:3] == [
        "Layer       Count   Time   Share  GFLOP/s   GB/s",
        "(all)              7.000  100.0%      2.2  0.715",
        "  blocks.*      3  6.000   85.7%      2.6  0.801",
    ]
    assert "matmul  blocks.*.up        3  3.000  42.9%      2.6  0.801  [5000, 8] [8, 32]" in kernels
    assert "blocks.2.down" in profile.breakdown(expand=True)
    with pytest.raises(ValueError, match="at least 1"):
        profile.breakdown(runs=0)


@pytest.mark.usefixtures("ticking")
def test_the_slow_one_of_repeated_layers_is_named():
    x = static.data("x", [2])
    for number, count in enumerate([1, 1, 9, 1]):
        with static.name_scope(f"stage_{number}"):
            for _ in range(count):
                x = x.tanh()
    assert "stage_2, 3.0 x the mean" in profile_on_host([x], ones(x=2), "reference").breakdown()


@pytest.mark.usefixtures("ticking")
def test_one_stall_does_not_make_a_layer_the_slow_one():
    stack = nn.Sequential(nn.Tanh(), nn.Tanh(), nn.Tanh())
    profile = profile_on_host([stack(static.data("x", [2]))], ones(x=2), "reference", runs=3)
    next(each for each in profile.recording.threads[0][1].walk() if each.work).end += 1
    _, row = profile.layer_rows()
    assert row.layers == pytest.approx({"0": 3, "1": 1003, "2": 3}) and row.slowest is None


def test_nothing_is_described_while_the_profiler_is_off(executor, monkeypatch):
    for described in (work.OpWork, work.KernelFormulas, work.KernelWork):
        monkeypatch.setattr(described, "__init__", lambda *_: pytest.fail("the profiler is off"))
    y = static.data("x", [2], "float16").abs()
    assert executor.run(feed=ones("float16", x=2), fetch_list=[y])[0].tolist() == [1, 1]


def test_layers_of_different_kinds_do_not_fold():
    stack = nn.Sequential(nn.Linear(4, 4), nn.Softmax(), nn.Linear(4, 4), nn.Softmax(), nn.Tanh())
    profile = profile_on_host([stack(static.data("x", [2, 4]))], ones(x=(2, 4)), "reference")
    assert {row.path for row in profile.layer_rows()} == {(), ("{0,2}",), ("{1,3}",), ("4",)}


def test_layers_of_different_sizes_do_not_fold(mode):
    stack = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 64))
    profile = profile_on_host([stack(static.data("x", [2, 4]))], ones(x=(2, 4)), mode)
    assert {row.path for row in profile.layer_rows()} == {(), ("{0,1}",), ("2",)}
    assert {row.layer for row in profile.kernel_rows() if row.flops} == {"{0,1}", "2"}


def test_two_models_of_one_class_do_not_fold():
    generator, critic = nn.Sequential(nn.Linear(4, 8)), nn.Sequential(nn.Linear(8, 2))
    profile = profile_on_host([critic(generator(static.data("x", [2, 4])))], ones(x=(2, 4)), "reference")
    assert {row.path[0] for row in profile.layer_rows()[1:]} == {generator.full_name(), critic.full_name()}


def test_a_fused_kernel_belongs_to_one_layer_and_lists_the_others():
    stack = nn.Sequential(("dense", nn.Linear(4, 4)), ("squash", nn.Tanh()))
    (row,) = profile_on_host([stack(static.data("x", [2, 4]))], ones(x=(2, 4))).kernel_rows()
    assert (row.layer, row.layers) == ("dense", ("dense", "squash"))


def test_a_name_cannot_drive_the_terminal():
    with static.name_scope("red\x1b[31m\nline"):
        y = static.data("x", [2]).tanh()
    text = profile_on_host([y], ones(x=2)).breakdown()
    assert "\x1b" not in text and r"red\x1b[31m\nline" in text


def test_a_devices_kernels_have_no_rates_on_the_hosts_clock(measure, place):
    profile = measure([static.data("x", [2]).tanh()], ones(x=2), state="CPU")
    assert (row_of(profile, "tanh").bytes_per_second is None) == (not place.is_host)
    assert ("time of its launch" in profile.breakdown()) == (not place.is_host)


def test_the_trace_has_a_track_of_layers_for_each_run(measure):
    feed = ones(x=(5, 8))
    trace = measure([Model()(*declared(feed))], feed, feed).chrome_trace()
    spans = json.loads(json.dumps(trace))["traceEvents"]
    layers = [each for each in spans if each.get("cat") == "layer"]
    blocks = [f"blocks.{number}{part}" for number in range(3) for part in ("", ".up", ".down")]
    assert [each["name"] for each in layers] == ["forward", "blocks", *blocks, "head"] * 2
    kernel = next(each for each in spans if each["args"].get("layer") == "blocks.1.up" and each not in layers)
    assert (kernel["args"]["flops"], kernel["args"]["shapes"]) == (2 * 5 * 8 * 32, "[5, 8] [8, 32]")
    around = [each["name"] for each in layers if 0 <= kernel["ts"] - each["ts"] < each["dur"]]
    assert around == ["forward", "blocks", "blocks.1", "blocks.1.up"]
    assert {each["tid"] for each in layers} == {1} and kernel["tid"] == 0


def test_paddles_switches_for_shapes_and_flops_are_accepted(capsys):
    y, executor = static.data("x", [3, 3]) @ static.data("y", [3, 2]), static.Executor()
    with profiler.Profiler(record_shapes=True, with_flops=True, on_trace_ready=lambda _: None) as steps:
        executor.run(feed=ones(x=(3, 3), y=(3, 2)), fetch_list=[y])
    steps.summary()
    assert "[3, 3] [3, 2]" in capsys.readouterr().out and flops(steps.profiler_result) == 36
