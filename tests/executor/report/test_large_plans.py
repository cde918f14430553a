"""The plan of a model of real size: what is folded, what is not, and who holds the memory."""

import itertools
import random
import re
from collections import Counter

import pytest

import oarlock
from oarlock import nn, static
from oarlock.executor.report.folding import merged, runs
from oarlock.graph.sizes import SizeValues
from support.random_graphs import random_graph


class Block(nn.Layer):
    def __init__(self, hidden=16, slope=None, device=None):
        super().__init__()
        self.up, self.down = nn.Linear(8, hidden), nn.Linear(hidden, 8)
        self.slope, self.device = slope, device

    def forward(self, x):
        hidden = self.up(x)
        with static.device_guard(self.device):
            hidden = nn.functional.leaky_relu(hidden, self.slope) if self.slope else oarlock.tanh(hidden)
        return self.down(hidden)


class Stack(nn.Layer):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x):
        return self.blocks(x)


def plan_for(place, *fetches, **options):
    return static.plan(static.default_main_program(), place, list(fetches), **options)


def plan_of(blocks, place="cpu", rows=None, **options):
    return plan_for(place, Stack(blocks)(static.data("x", [rows, 8])), **options)


def section(text, heading):
    rows = re.search(rf"(?m)^{heading}:.*((?:\n .*)*)", str(text))[1].splitlines()[1:]
    return [" ".join(row.split()) for row in rows]


def repeats(plan):
    return re.findall(r"(\d+) times, in (\S+)", str(plan))


def transformer_step(depth):
    with static.program_guard(program := static.Program(), static.Program()):
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32), depth)
        loss = model(static.data("x", [None, None, 16])).mean()
        oarlock.optimizer.AdamW(0.1).minimize(loss)
    return static.plan(program, "cpu", [loss])


def test_repeated_layers_are_printed_once_with_their_count(mode):
    plan = plan_of([Block() for _ in range(10)], mode=mode)
    assert repeats(plan) == [("10", "blocks.{0..9}")]
    assert sum("matmul" in row and ".up " in row for row in section(plan, "steps")) == 1
    assert str(plan).endswith("plan.text(expand=True) lists everything)")


def test_the_expanded_plan_has_every_kernel_with_its_layer():
    plan = plan_of([Block() for _ in range(10)])
    text = plan.text(expand=True)
    rows = [row for row in section(text, "steps") if re.match(r"1\.\d+ ", row)]
    assert [row.split()[0] for row in rows] == [f"1.{count}" for count in range(1, 41)]
    expected = [f"blocks.{index}.{name}" for index in range(10) for name in ("up", "down")]
    assert [re.search(r"blocks\S+", row)[0] for row in rows] == expected * 2  # The packing comes first.
    assert "times" not in text
    assert "expand" not in text


def test_a_layer_with_another_size_is_not_counted_as_a_repeat(mode):
    plan = plan_of([Block(hidden=32 if index == 5 else 16) for index in range(11)], mode=mode)
    assert repeats(plan) == [("5", "blocks.{0..4}"), ("5", "blocks.{6..10}")]


def test_a_layer_with_another_constant_is_not_counted_as_a_repeat():
    plan = plan_of([Block(slope=0.2 if index == 5 else 0.1) for index in range(11)])
    assert repeats(plan) == [("5", "blocks.{0..4}"), ("5", "blocks.{6..10}")]


def test_a_layer_with_another_attribute_is_not_counted_as_a_repeat():
    plan = plan_of(
        [nn.LayerNorm(8, epsilon=1e-3 if index == 9 else 1e-5) for index in range(19)], mode="reference"
    )
    assert repeats(plan) == [("9", "blocks.{0..8}"), ("9", "blocks.{10..18}")]


def test_a_last_layer_that_ends_differently_refers_to_the_repeat():
    result = Stack([Block(slope=0.1) for _ in range(10)])(static.data("x", [None, 8]))
    # The first block also holds the constants that all of them share.
    rows = section(plan_for("cpu", result, mode="reference"), "steps")
    assert "9 times, in blocks.{0..8} (6 to 68):" in rows
    assert rows[-1] == "then 6 to 9 once more, in blocks.9 (69 to 72)"


def test_a_short_plan_is_not_folded():
    plan = plan_of([Block() for _ in range(3)])
    assert section(plan, "steps") == section(plan.text(expand=True), "steps")


def test_a_training_step_is_no_longer_for_more_layers():
    shallow, deep = str(transformer_step(6)), str(transformer_step(12))
    assert deep.count("\n") <= shallow.count("\n") + 2 < 140
    assert max(map(len, deep.splitlines())) <= 160
    assert ".linear1 (grad)" in deep
    assert re.search(r"\d+ kernels that update state", deep)


def test_steps_and_transforms_between_places_are_folded_too():
    plan = plan_of([Block(device="cpu") for _ in range(12)], "gpu")
    assert len(section(plan, "steps")) < 30
    transforms = section(plan, "transforms")
    assert len(transforms) == 4
    assert sum(" 12 times " in row and "blocks.{0..11}" in row for row in transforms) == 2
    assert len(section(plan.text(expand=True), "transforms")) == len(plan.transforms) == 26


def test_many_numbered_feeds_share_a_row():
    feeds = [static.data(f"past.{index}.key", [None, 4]) for index in range(20)]
    plan = plan_for("cpu", oarlock.add_n(feeds), shapes={each.name: (2, 4) for each in feeds})
    assert "feed   past.{0..19}.key: float32[2, 4] (20 times)\n" in str(plan)


def test_the_peak_inside_an_arena_names_its_layers():
    plan = plan_of([Block(), Block(hidden=4096), Block()], rows=1000)
    arena = [each for each in plan.live_at_peak[oarlock.CPUPlace()] if each.part == "arena"]
    assert (arena[0].bytes, arena[-1].bytes) == (4 * 1000 * 4096, 4 * 1000 * 8)
    assert (arena[0].path[:2], arena[0].meta.shape) == (("blocks", "1"), (1000, 4096))
    assert any(re.match(r"9\d% blocks\.1\S* 15\.6 MiB ", row) for row in section(plan, "peak memory"))


def test_the_peak_of_a_reference_run_names_its_variables():
    x = static.data("x", [1000])
    kept = oarlock.exp(x)
    dead = oarlock.tanh(x)
    wide = oarlock.concat([oarlock.sin(dead)] * 4)
    (live,) = plan_for("cpu", kept, wide.sum(), mode="reference").live_at_peak.values()
    assert (live[0].variable, live[0].op, live[0].bytes) == (wide.name, "concat", 16000)
    assert "x" in {each.variable for each in live}
    assert dead.name not in {each.variable for each in live}


def test_state_belongs_to_the_layer_that_reads_it():
    held = Counter()
    for each in plan_of([Block(), Block(hidden=100)], mode="reference").live_at_peak[oarlock.CPUPlace()]:
        if each.part == "state":
            held[each.layer] += each.bytes // 4
    assert held == {"blocks.0.up": 144, "blocks.0.down": 136, "blocks.1.up": 900, "blocks.1.down": 808}


@pytest.mark.parametrize("seed", range(10))
def test_the_live_tensors_add_up_to_the_peak(seed, mode):
    graph = random_graph(seed)
    plan = static.plan(graph.program, "gpu", graph.fetches, mode=mode)
    example = plan.summary.symbols.example
    for place, memory in plan.memory.items():
        for part, size in memory._asdict().items():
            held = sum(example(each.bytes) for each in plan.live_at_peak[place] if each.part == part)
            # An arena has gaps, and a peak in symbols is only a bound.
            is_exact = part == "state" or (part == "arrays" and isinstance(size, int))
            assert held == example(size) if is_exact else held <= example(size)


def test_derived_sizes_get_short_names_whose_definitions_are_right():
    result = image = static.data("x", [1, 3, None, None])
    for _ in range(6):
        result = nn.Conv2D(3, 3, 3, stride=2, padding=1)(result)
    plan = plan_for("cpu", result)
    assert max(map(len, str(plan).splitlines())) <= 160
    sizes = {"height": 1000, "width": 333}
    for row in section(plan, "sizes"):
        exec(row.replace("x.2", "height").replace("x.3", "width"), sizes)
    assert eval(re.search(r"fetch .*float32(\[.*\])", str(plan))[1], sizes) == [1, 3, 16, 6]
    values = SizeValues({image.meta.shape[2].symbol: 1000, image.meta.shape[3].symbol: 333})
    assert values(plan.memory[oarlock.CPUPlace()].arrays) == 4 * 3 * (1000 * 333 + 16 * 6)


def test_sizes_that_are_squared_again_and_again_are_reported():
    result = static.data("x", [None])
    for _ in range(40):
        result = (result.unsqueeze(0) * result.unsqueeze(1)).flatten()
    assert max(map(len, str(plan_for("cpu", result, mode="reference")).splitlines())) <= 160


def test_no_name_makes_a_long_line_or_a_line_of_its_own():
    with static.name_scope("{0}" * 200 + "9" * 5000):
        result = oarlock.tanh(static.data("x\nsteps: none", [None]))
    lines = str(plan_for("gpu", result)).splitlines()
    assert max(map(len, lines)) <= 160
    assert not any(line.startswith("steps: none") for line in lines)


@pytest.mark.parametrize("seed", range(20))
def test_runs_written_out_again_are_the_rows(seed):
    generator = random.Random(seed)
    parts = (generator.choices("abc", k=generator.randint(1, 9)) * generator.randint(1, 5) for _ in range(8))
    rows = list(itertools.chain.from_iterable(parts))
    again = []
    for start, period, times, more in runs(rows, [f"layers.{index // 4}" for index in range(len(rows))]):
        assert start == len(again)
        again += rows[start : start + period] * times + rows[start : start + more]
    assert again == rows


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([3, 3], "3"),
        ([1, 2], "{1,2}"),
        ([2, 1, 0], "{2..0}"),
        ([0, 1, 3], "{0,1,3}"),
        (range(0, 20, 2), "{0,2,...,18}"),
    ],
)
def test_merged_names_show_their_indices(indices, expected):
    assert merged(f"stage1.{index}.conv2" for index in indices) == f"stage1.{expected}.conv2"
