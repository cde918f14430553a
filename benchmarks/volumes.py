"""Times 3-D convolutions, alone and with both gradients, beside PyTorch on one thread."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import oarlock
from oarlock import static

# The input's shape, the filter's, the stride and the padding.
CASES = [
    ((2, 32, 16, 32, 32), (32, 32, 3, 3, 3), 1, 1),
    ((2, 128, 4, 14, 14), (128, 128, 3, 3, 3), 1, 1),
    ((2, 64, 8, 28, 28), (128, 64, 3, 3, 3), 2, 1),
    ((2, 3, 16, 64, 64), (32, 3, 3, 7, 7), 2, 1),
    ((2, 64, 8, 28, 28), (64, 64, 3, 1, 1), 1, 0),
    ((2, 64, 8, 28, 28), (64, 64, 1, 1, 1), 1, 0),
    ((2, 48, 8, 28, 28), (48, 1, 3, 3, 3), 1, 1),
]


def milliseconds(call: Callable[[], Any]) -> float:
    start = time.thread_time()
    call()
    return (time.thread_time() - start) * 1e3


def medians(shape: tuple[int, ...], filter_shape: tuple[int, ...], stride: int, padding: int) -> list[float]:
    options = (None, stride, padding, 1, shape[1] // filter_shape[1])
    with static.program_guard(program := static.Program(), static.Program()):
        x, filter = static.data("x", shape), static.data("filter", filter_shape)
        x.stop_gradient = filter.stop_gradient = False
        y = oarlock.nn.functional.conv3d(x, filter, *options)
        gradients = static.gradients(y, [x, filter], seed := static.data("seed", y.shape))
    random, executor = np.random.default_rng(0), static.Executor()
    feed = {each.name: random.standard_normal(each.shape, np.float32) for each in (x, filter, seed)}
    inputs = [torch.tensor(feed[name], requires_grad=True) for name in ("x", "filter")]

    def theirs() -> Any:
        return torch.conv3d(inputs[0], inputs[1], *options)

    calls: list[Callable[[], Any]] = [
        lambda: executor.run(program, feed, [y, *gradients])[1:],
        lambda: torch.autograd.grad(theirs(), inputs, torch.from_numpy(feed["seed"])),
        lambda: executor.run(program, feed, [y]),
        theirs,
    ]
    for actual, expected in zip(calls[0](), calls[1](), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(actual).max())
    return list(np.median([[milliseconds(call) for call in calls] for _ in range(11)], 0))


def main() -> None:
    torch.set_num_threads(1)
    oarlock.set_num_threads(1)
    print(
        "| Input | Filter | Stride | With gradients | PyTorch | Forward | PyTorch |\n|---|---|" + "--:|" * 5
    )
    for case in CASES:
        shapes = [" x ".join(map(str, shape)) for shape in case[:2]]
        print("|", " | ".join([*shapes, str(case[2]), *(f"{each:.1f}" for each in medians(*case))]), "|")


if __name__ == "__main__":
    main()
