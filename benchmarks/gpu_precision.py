"""float32, bfloat16 and float16 on a GPU, beside eager PyTorch with `autocast`.

The weights are random and the same in both. Feeds and results stay on the device, and TF32 is off.
"""

import argparse
import os
import statistics
import sys
from dataclasses import replace

import numpy as np

import oarlock
from engines import ENGINES
from tables import duration, print_table, ratio
from timing import time_steps
from workloads import Case, mlp, random_filter, random_transformer_block, random_values, transformer_block

PRECISIONS = ("float32", "bfloat16", "float16")
# By what fraction of its norm a result may differ from PyTorch's in float32.
TOLERANCES = {"float32": 1e-3, "bfloat16": 3e-2, "float16": 3e-2}
SECONDS = 0.15


def encoder(generator, batch, tokens, width, heads):
    """One transformer block."""

    def function(ops, layers, x):
        return transformer_block(ops, layers, x, heads, ops.attention)

    layers = random_transformer_block(generator, width)
    return Case("forward", function, [random_values(generator, batch, tokens, width)], layers)


def convolutions(generator, batch, channels, side):
    """A training step of three 3 x 3 convolutions, which has all three of cuDNN's directions."""

    def function(ops, layers, x, target):
        for layer in layers:
            x = ops.relu(layer(x))
        return ops.mean_square_error(x, target)

    feeds = [random_values(generator, batch, channels, side, side) for _ in range(2)]
    return Case("train", function, feeds, [random_filter(generator, channels, channels, 3) for _ in range(3)])


# Each row's function, its sizes, and sizes with which to try the script on a CPU.
ROWS = {
    "encoder, inference": (encoder, (32, 256, 1024, 16), (2, 8, 16, 2)),
    "perceptron, training": (mlp, (4096, 2048, 2048, 2048, 1000), (8, 16, 16, 4)),
    "convolutions, training": (convolutions, (32, 128, 56), (2, 8, 6)),
}


def measure(engine, case):
    """The median time of a step, and its first result, or in training its first five losses."""
    with oarlock.static.scope_guard(oarlock.static.Scope()):
        step, feeds = engine.prepare(case), [engine.feed(each) for each in case.feeds]
        # Graphs are captured, and algorithms chosen, in the first few steps.
        results = [step(*feeds) for _ in range(5)]
        result = np.stack([engine.to_numpy(each) for each in results[: None if case.kind == "train" else 1]])
        return statistics.median(time_steps(step, feeds, SECONDS)), result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--place", choices=["gpu", "cpu"], default="gpu", help="cpu only tries the script")
    place = parser.parse_args().place
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    ours, theirs = (ENGINES[name].load(place) for name in ("oarlock", "torch"))
    rows, failures = [], []
    for name, (build, *sizes) in ROWS.items():
        case, first = build(np.random.default_rng(0), *sizes[place == "cpu"]), None
        for precision in PRECISIONS:
            (time, result), (their_time, their_result) = (
                measure(engine, replace(case, precision=precision)) for engine in (ours, theirs)
            )
            plain_time, expected = first = first or (time, their_result)
            error, their_error = (
                np.linalg.norm(each - expected) / np.linalg.norm(expected) for each in (result, their_result)
            )
            if not error < TOLERANCES[precision]:
                failures.append(f"{name} in {precision}")
            rows.append(
                {
                    "Workload": name,
                    "Precision": precision,
                    "Oarlock": duration(time),
                    "Over its float32": ratio(plain_time / time),
                    "PyTorch": duration(their_time),
                    "Lead": ratio(their_time / time),
                    "Error: Oarlock, PyTorch": f"{error:.1e}, {their_error:.1e}",
                }
            )
    print_table(f"Precisions on the {place.upper()}", rows)
    if failures:
        sys.exit(f"Too far from PyTorch's float32: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
