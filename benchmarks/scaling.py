"""Data-parallel scaling: mlp_wide on single-threaded ranks, against one such rank on the whole batch.

    mpiexec -n 2 python benchmarks/scaling.py

Both are timed in interleaved rounds of one job, so a drift in the machine's speed affects them alike. The
ranks also run their shares with no collectives, which bounds the speedup.
"""

import argparse
import dataclasses
import statistics
from types import SimpleNamespace

import numpy as np

import oarlock
from engines.static_graph import prepare_step
from networks import mlp
from oarlock import static
from oarlock.distributed import fleet
from timing import format_seconds, timed
from workloads import STEPS

WIDTHS = STEPS["mlp_wide"].sizes[1:]


def distributed_adam(**settings):
    return fleet.distributed_optimizer(oarlock.optimizer.Adam(**settings))


def stepper(case, adam):
    framework = SimpleNamespace(**vars(oarlock) | {"optimizer": SimpleNamespace(Adam=adam)})
    step = prepare_step(framework, static.Executor("cpu"), oarlock.CPUPlace(), case)
    return lambda: step(*case.feeds)


def median_seconds(step, steps):
    return statistics.median(timed(step)[0] for _ in range(steps))


def main(batch, rounds, steps):
    fleet.init(is_collective=True)
    oarlock.set_num_threads(1)
    rank, ranks = fleet.worker_index(), fleet.worker_num()
    if ranks == 1 or batch % ranks:
        raise SystemExit(
            f"start this with mpiexec -n, and two or more ranks that divide the batch of {batch}"
        )
    whole = mlp(np.random.default_rng(0), batch, *WIDTHS)
    own = dataclasses.replace(whole, feeds=[np.split(each, ranks)[rank] for each in whole.feeds])
    alone, together = stepper(whole, oarlock.optimizer.Adam), stepper(own, distributed_adam)
    for _ in range(3):
        np.testing.assert_allclose(fleet.util.all_reduce(together()) / ranks, alone(), rtol=1e-3)

    unlinked, times = stepper(own, oarlock.optimizer.Adam), []
    for _ in range(rounds):
        row = [median_seconds(alone, steps) if rank == 0 else 0]
        for step in (together, unlinked):
            fleet.barrier_worker()
            row.append(median_seconds(step, steps))
        times.append(fleet.util.all_reduce(row, "max"))
    if rank == 0:
        one, *others = np.transpose(times)
        print(f"mlp_wide at batch {batch}, a step on 1 rank: {format_seconds(np.median(one))}")
        for title, seconds in zip([f"{ranks} ranks", "the same with no collectives"], others, strict=True):
            least, middle, most = np.quantile(one / seconds, [0, 0.5, 1])
            print(f"{title}: {format_seconds(np.median(seconds))}, {middle:.2f}x ({least:.2f} to {most:.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measure data-parallel scaling on mlp_wide.")
    parser.add_argument("--batch", type=int, default=1024, help="of all ranks together")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=20, help="of each kind in a round")
    main(**vars(parser.parse_args()))
