"""Square float32 matmuls, with every transpose, as a share of the peak that is measured beside each."""

import itertools
import statistics

import numpy as np

import oarlock
from limits import peak_flops
from oarlock import static
from timing import time_steps

SIDES = (128, 256, 512, 1024, 2048, 509, 1021)
TRANSPOSES = list(itertools.product([False, True], repeat=2))


def share_of_peak(side, transposes):
    with static.program_guard(program := static.Program()):
        result = oarlock.matmul(*(static.data(name, [None, side]) for name in "xy"), *transposes)
    feed = {name: np.random.default_rng(0).normal(size=(side, side)).astype("float32") for name in "xy"}
    arguments, run = (program, feed, [result]), static.Executor("cpu").run
    x, y = (
        each.T if is_transposed else each
        for each, is_transposed in zip(feed.values(), transposes, strict=True)
    )
    np.testing.assert_allclose(run(*arguments)[0][::37], x[::37].astype("float64") @ y, atol=side * 1e-6)
    # The machine's speed drifts, so each round has a peak of its own.
    rounds = (
        2 * side**3 / statistics.median(time_steps(run, arguments, 0.15)) / peak_flops() for _ in range(5)
    )
    return statistics.median(rounds)


if __name__ == "__main__":
    print(f"Peak: {peak_flops() / 1e9:.0f} GFLOP/s\n\n side    x y   x yT   xT y  xT yT")
    for side in SIDES:
        print(f"{side:5}", *(f"{share_of_peak(side, each):6.0%}" for each in TRANSPOSES), flush=True)
