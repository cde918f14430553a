"""Resident memory stays flat. Nothing here calls the collector, since a service would not."""

import itertools
import mmap
import sys
import threading
import time

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.cpu.codegen import jit
from support.small_programs import classifier

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident():
    """In mebibytes."""
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE / 2**20


def quarters(work, count):
    """The most memory in each quarter of the calls of `work(number)`."""
    samples = []
    for number in range(count):
        work(number)
        if number % max(count // 1000, 1) == 0:
            samples.append(resident())
    return [max(part) for part in np.array_split(samples, 4)]


def training():
    loss, executor = classifier(), static.Executor("cpu")
    executor.run(static.default_startup_program())

    def step(rows):
        feed = {"x": np.ones((rows, 3), "float32"), "label": np.arange(rows) % 4}
        assert np.isfinite(executor.run(feed=feed, fetch_list=[loss])[0])

    return step


def a_million_steps():
    step = training()
    return quarters(lambda _: step(8), 1_000_000)


def new_shapes():
    """Each is run four times, which makes a fast path for it."""
    step, sizes = training(), np.random.default_rng(0).permutation(5000) + 1
    return quarters(lambda number: [step(sizes[number]) for _ in range(4)], 5000)


def new_specializations():
    """Which of 13 inputs broadcast is new each time, so each shape is lowered, fused and compiled."""
    inputs, executor = [static.data(f"x{number}", [None]) for number in range(13)], static.Executor("cpu")
    total = sum(inputs)

    def run(number):
        feed = {
            each.name: np.ones(1 + 4 * (number + 1 >> bit & 1), "float32") for bit, each in enumerate(inputs)
        }
        assert executor.run(feed=feed, fetch_list=[total])[0].tolist() == [13] * 5

    return quarters(run, 5000)


def build_run_and_drop(number):
    """A quarter of a mebibyte of weights, and a kernel that no other number has."""
    with static.program_guard(static.Program(), static.Program()), static.scope_guard(static.Scope()):
        y = static.nn.fc(static.data("x", [None, 256]), 256)
        for digit in f"{number:05}":
            y = oarlock.abs(y) + 1
            for bit in f"{int(digit):04b}":
                y = oarlock.ceil(y) if bit == "1" else oarlock.sqrt(y)
        executor = static.Executor("cpu")
        executor.run(static.default_startup_program())
        for _ in range(4):
            assert executor.run(feed={"x": np.ones((2, 256), "float32")}, fetch_list=[y])[0].min() >= 1


def dropped_programs():
    """The cache of kernels is made small, so that it is full within the first quarter."""
    jit._MOST_CACHED = 128
    return quarters(build_run_and_drop, 1000)


def dropped_programs_in_four_threads():
    """One thread or another is nearly always planning."""
    jit._MOST_CACHED, numbers, samples = 128, itertools.count(), []

    def work():
        while (number := next(numbers)) < 1000:
            build_run_and_drop(number)
            samples.append(resident())

    threads = [threading.Thread(target=work) for _ in range(4)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert len(samples) == 1000
    return [max(part) for part in np.array_split(samples, 4)]


@pytest.mark.parametrize(
    ("work", "allowed"),
    [
        (a_million_steps, 1),
        (new_shapes, 3),
        (new_specializations, 16),
        (dropped_programs, 8),
        (dropped_programs_in_four_threads, 16),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_memory_is_flat_once_the_caches_are_full(work, allowed, in_new_process, report):
    peaks = in_new_process(work)
    report(f"{work.__name__}: {', '.join(f'{peak:.1f}' for peak in peaks)} MiB in each quarter")
    assert peaks[3] - peaks[1] < allowed


def one_huge_request():
    x, executor = static.data("x", [None, 1]), static.Executor("cpu")
    total = (x @ oarlock.ones([1, 256]) @ oarlock.ones([256, 1])).sum()
    sizes = []
    for rows, seconds in ((8, 0), (2**20, 0), (8, 12)):
        time.sleep(seconds)
        executor.run(feed={"x": np.ones((rows, 1), "float32")}, fetch_list=[total])
        sizes.append(resident())
    return sizes


def test_the_memory_of_one_huge_request_goes_back(in_new_process, report):
    before, peak, after = in_new_process(one_huge_request)
    report(
        f"one huge request: {before:.0f} MiB before, {peak:.0f} after it, {after:.0f} when 12 s have passed"
    )
    assert peak > before + 1000 and after < before + 20
