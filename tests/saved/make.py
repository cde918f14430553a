"""What wrote the files in this folder. They never change: a later format adds files of its own."""

import math
import sys
from pathlib import Path

import numpy as np

import oarlock
from oarlock import nn, static


def wave(*shape, phase=0.0):
    return np.sin(np.arange(math.prod(shape)) * 1.7 + phase).reshape(shape).astype("float32")


def training_program():
    """Returns the scheduler, what dropout leaves of the input, and the loss."""
    kept = nn.functional.dropout(static.data("x", [None, 3]), 0.5)
    weight = static.create_parameter(
        [3, 2], "float32", "w", default_initializer=nn.initializer.Assign(wave(3, 2))
    )
    loss = oarlock.square(kept @ weight - 1).mean()
    scheduler = oarlock.optimizer.lr.ExponentialDecay(0.1, gamma=0.5)
    oarlock.optimizer.Adam(scheduler).minimize(loss)
    return scheduler, kept, loss


def write_checkpoint(folder):
    """After three steps. It prints which inputs each of five steps keeps, to be copied into the test."""
    oarlock.seed(7)
    scheduler, kept, _ = training_program()
    executor = static.Executor()
    executor.run(static.default_startup_program())
    for step in range(5):
        if step == 3:
            static.save(static.default_main_program(), folder / "version_1")
        (values,) = executor.run(feed={"x": wave(4, 3, phase=1)}, fetch_list=[kept])
        scheduler.step()
        print("".join(str(int(each != 0)) for each in values.flat))


def write_model(folder):
    image, count = static.data("image", [None, 2, 4, 4]), static.data("count", [], "int64")
    convolution, batch_norm, layer_norm = (
        nn.Conv2D(2, 3, 3, stride=2, padding=1),
        nn.BatchNorm2D(3),
        nn.LayerNorm(12),
    )
    features = layer_norm(nn.functional.relu(batch_norm(convolution(image))).flatten(1))
    _, looped = static.nn.while_loop(
        lambda step, _: step < count,
        lambda step, value: [step + 1, value * 0.5 + features],
        [oarlock.zeros([], "int64"), features],
    )
    result = static.nn.cond(count > 2, lambda: -looped, lambda: looped + 10)
    constants = [
        oarlock.full([1], 2**63 - 1, "int64"),
        oarlock.full([1], 2**53 + 1, "int64"),
        *(oarlock.full([1], value, "float64") for value in (0.9, -0.0, -math.inf, math.nan)),
        oarlock.assign(np.array([True, False])),
        oarlock.assign(np.array([1.5, -2], oarlock.bfloat16)),
    ]
    program = static.default_main_program()
    values = {
        "conv2d_0.w_0": wave(3, 2, 3, 3),
        "conv2d_0.b_0": wave(3, phase=1),
        "batch_norm2d_0.w_0": wave(3, phase=2),
        "batch_norm2d_0.b_0": wave(3, phase=3) + 1,
        "batch_norm2d_0.w_1": wave(3, phase=4),
        "batch_norm2d_0.w_2": wave(3, phase=5) + 2,
        "layer_norm_0.w_0": wave(12, phase=6),
        "layer_norm_0.b_0": wave(12, phase=7),
    }
    static.set_program_state(program, values)
    static.save_inference_model(folder / "version_1", [image, count], [result, *constants], static.Executor())


def trained_layer():
    """One step of Adam on a gradient of ones, at a rate of 0.1, after which the scheduler halves that."""
    layer = nn.Linear(3, 2, nn.initializer.Assign(wave(3, 2)))
    scheduler = oarlock.optimizer.lr.ExponentialDecay(0.1, gamma=0.5)
    optimizer = oarlock.optimizer.Adam(scheduler)
    optimizer.minimize(layer(static.data("x", [None, 3])).sum())
    executor = static.Executor()
    executor.run(static.default_startup_program())
    executor.run(feed={"x": np.ones((1, 3), "float32")})
    scheduler.step()
    return layer, optimizer, executor


def write_paddles_names(folder):
    """Release 0.1.0 wrote these in our format, and later releases write Paddle's, with a note in each."""
    layer, optimizer, executor = trained_layer()
    folder /= f"release_{oarlock.__version__}"
    oarlock.save(layer.state_dict(), folder / "net.pdparams")
    oarlock.save(optimizer.state_dict(), folder / "net.pdopt")
    nested = {"epoch": 3, "halves": [np.array([1.5, -2], oarlock.bfloat16), (np.float32(2), None)]}
    oarlock.save(nested, folder / "nested.pdstates")
    oarlock.fluid.io.save_params(executor, folder / "variables")
    oarlock.fluid.io.save_persistables(executor, folder, filename="combined")
    if oarlock.__version__ != "0.1.0":
        static.save(static.default_main_program(), folder / "run.pdparams")


if __name__ == "__main__":
    # The folder, and then the names of the functions to run.
    for name in sys.argv[2:]:
        with static.program_guard(static.Program(), static.Program()), oarlock.utils.unique_name.guard():
            globals()[name](Path(sys.argv[1]))
