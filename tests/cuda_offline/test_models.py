"""The training steps of the larger samples on generated CUDA kernels with no GPU."""

import numpy as np
import train_characters
import train_digits_convolution

import oarlock
from oarlock import static


def assert_trains_as_on_the_cpu(executor, startup, main, feed, loss):
    curves = []
    for each in (executor, static.Executor(oarlock.CPUPlace(), mode="reference")):
        with static.scope_guard(static.Scope()):
            oarlock.seed(0)
            # Not on the emulated GPU, where initializers would cost one more run of the compilers.
            static.Executor(oarlock.CPUPlace(), mode="reference").run(startup)
            curves.append([each.run(main, feed, [loss])[0] for _ in range(2)])
    assert curves[0][1] < 0.99 * curves[0][0]
    np.testing.assert_allclose(*curves, rtol=1e-4)


def test_the_convolutional_sample(executor):
    programs = train_digits_convolution.build_programs(0.0003)
    images = np.random.default_rng(0).random((3, 1, 8, 8), np.float32)
    feed = {"image": images, "label": [[1], [1], [7]]}
    assert_trains_as_on_the_cpu(executor, programs.startup, programs.main, feed, programs.loss)


def test_the_transformer_sample(executor, monkeypatch):
    monkeypatch.setattr(train_characters, "WIDTH", 8)
    loss, schedule = train_characters.build_training(train_characters.Writer(5), steps=10)
    schedule.step(2)
    programs = static.default_startup_program(), static.default_main_program()
    assert_trains_as_on_the_cpu(executor, *programs, {"window": [[0, 1, 2, 4], [3, 3, 1, 0]]}, loss)
