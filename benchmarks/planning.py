"""Time what happens before the steady state: long programs, and a new batch size on a warm program."""

import argparse
import gc
import statistics
import tempfile
import tracemalloc

import numpy as np

import oarlock
from engines import ENGINES
from engines.static_graph import build_programs, feed_names
from networks import chain
from timing import format_seconds, time_steps, timed, use_cold_caches
from workloads import WORKLOADS

OPS_IN_A_LINK = 4
NEW_BATCH_SIZES = [3, 17, 33, 50, 63, 65, 100]


def time_chain(length: int) -> list[float]:
    """The seconds to build, to plan and to run for the first time a chain of `length` ops."""
    place = oarlock.CPUPlace()
    case = chain(np.random.default_rng(0), 16, links=length // OPS_IN_A_LINK)
    gc.collect()
    build, (program, _, result, _) = timed(build_programs, oarlock, case)
    plan, _ = timed(oarlock.static.plan, program, place, fetch_list=[result])
    # A program of its own, so that the first run cannot reuse that plan.
    program, _, result, _ = build_programs(oarlock, case)
    feed = dict(zip(feed_names(case), case.feeds, strict=True))
    first_run, _ = timed(oarlock.static.Executor(place).run, program, feed, [result])
    return [build, plan, first_run]


def peak_bytes(length: int) -> int:
    """Of Python's objects and NumPy's arrays. Tracing them is slow, so this is a run of its own."""
    tracemalloc.start()
    try:
        case = chain(np.random.default_rng(0), 16, links=length // OPS_IN_A_LINK)
        program, _, result, _ = build_programs(oarlock, case)
        feed = dict(zip(feed_names(case), case.feeds, strict=True))
        oarlock.static.Executor(oarlock.CPUPlace()).run(program, feed, [result])
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def print_growth(lengths: list[int]) -> None:
    print("Growth is linear if the time per op stays level. A first run plans, compiles, binds and runs;")
    print("it can reuse the kernels that a shorter chain compiled.")
    print(f"{'ops':>7}" + "".join(f"{stage:>12}{'per op':>10}" for stage in ("build", "plan", "first run")))
    time_chain(OPS_IN_A_LINK)  # Starting the compiler is not a cost of the first length.
    for length in lengths:
        cells = (
            f"{format_seconds(time):>12}{format_seconds(time / length):>10}" for time in time_chain(length)
        )
        print(f"{length:>7}" + "".join(cells), flush=True)
    for length in (lengths[0], lengths[-1]):
        print(
            f"Building and running {length} ops peaks at {peak_bytes(length) / length / 1000:.1f} KB an op."
        )


def time_new_batch_sizes(engine) -> tuple[float, float]:
    """The median first step at a batch size not seen before, and the median step once it has been."""
    workload = WORKLOADS["mlp_small"]
    usual_batch, *widths = workload.sizes

    def case_of(batch):
        return workload.build(np.random.default_rng(0), batch, *widths)

    def feeds_of(batch):
        return [engine.feed(array) for array in case_of(batch).feeds]

    step = engine.prepare(case_of(usual_batch))
    step(*feeds_of(usual_batch))
    first_steps, warm_steps = [], []
    for feeds in map(feeds_of, NEW_BATCH_SIZES):
        first_steps.append(timed(step, *feeds)[0])
        warm_steps.append(statistics.median(time_steps(step, feeds, 0.02)))
    return statistics.median(first_steps), statistics.median(warm_steps)


def print_new_batch_sizes() -> None:
    print(f"mlp_small, warm, then fed batches of {', '.join(map(str, NEW_BATCH_SIZES))}; medians.")
    print(f"{'engine':<9}{'new size':>10}{'same size again':>17}")
    for name in ("oarlock", "jax"):
        if ENGINES[name].is_installed:
            first_step, warm_step = time_new_batch_sizes(ENGINES[name].load("cpu"))
            print(f"{name:<9}{format_seconds(first_step):>10}{format_seconds(warm_step):>17}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[2_000, 5_000, 10_000, 20_000])
    lengths = parser.parse_args().lengths
    oarlock.enable_static()
    with tempfile.TemporaryDirectory() as folder:
        use_cold_caches(folder)
        print_growth(lengths)
        print()
        print_new_batch_sizes()


if __name__ == "__main__":
    main()
