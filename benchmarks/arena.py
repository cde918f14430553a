"""The size of each training step's arena, relative to the peak size of the tensors that are live in it."""

import numpy as np

import oarlock
from engines.static_graph import build_programs, feed_names
from oarlock.kernels.arena import bytes_of, lay_out
from workloads import STEPS


def arena_and_peak(case):
    main, _, loss, _ = build_programs(oarlock, case)
    shapes = {name: feed.shape for name, feed in zip(feed_names(case), case.feeds, strict=True)}
    (segment,) = oarlock.static.plan(main, "cpu", [loss], shapes).segments
    routine, live, peak = segment.general().main, 0, 0
    for born, dead in routine.memory.lifetimes:
        live += sum(map(bytes_of, born))
        peak = max(peak, live)
        live -= sum(map(bytes_of, dead))
    return lay_out(routine.memory.lifetimes, bytes_of)[1], peak


if __name__ == "__main__":
    for name in ("mlp_small", "mlp_wide", "lenet", "block", "sparse"):
        for first, *others in (STEPS[name].sizes, STEPS[name].odd_sizes):
            for batch in (first, 10 * first):
                arena, peak = arena_and_peak(STEPS[name].build(np.random.default_rng(0), batch, *others))
                print(f"{name:10} batch {batch:5}: {arena:11,} bytes, {arena / peak:.2f} of the peak")
