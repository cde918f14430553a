"""Profile the copies that one missing transform rule causes.

The backward pass of a network that is only `abs` starts by filling a tensor of the output's shape with ones.
The shape is on the host. A fill op with the default rule has it copied to the device like any other input,
and its kernel then has to copy it straight back. The built-in fill declares that it reads it on the host.
"""

import argparse

import numpy as np

import oarlock
from oarlock import ops, static


@ops.define_op
class NaiveFill(ops.OpDefinition):
    name = "naive_fill"
    inputs = (ops.Slot("ShapeTensor"),)

    def infer_meta(self, shape, *, value):
        return ops.TensorMeta([ops.unknown_size() for _ in range(shape.size)], oarlock.float32)


@ops.register_kernel("naive_fill", dtypes=["int64"])
def naive_fill(context, out, shape, *, value):
    return context.xp.full(context.to_host(shape).tolist(), value, out.dtype)


FILLS = {
    "naive_fill": lambda shape: ops.apply("naive_fill", shape, value=1.0),
    "fill_constant": lambda shape: oarlock.full(shape, 1.0, "float32"),
}


def best_device():
    return oarlock.CUDAPlace(0) if oarlock.is_compiled_with_cuda() else oarlock.SimulatedPlace(0)


def profile(fill, place, mode="reference", steps=100):
    """Prints the profile of the network's forward and backward pass. Returns it, and the gradient."""
    program = static.Program()
    with static.program_guard(program, static.Program()):
        x = static.data("x", [None, None], "float32")
        x.stop_gradient = False
        y = oarlock.abs(x)
        (gradient,) = static.gradients([y], [x], [FILLS[fill](oarlock.shape(y))])

    executor = static.Executor(place, mode=mode)
    feed = {"x": np.linspace(-1, 1, 64 * 256, dtype="float32").reshape(64, 256)}
    executor.run(program, feed, [gradient])  # Plans and compiles, which the profile should leave out.
    with oarlock.profiler.profiler(sorted_key="total") as measured:
        for _ in range(steps):
            (result,) = executor.run(program, feed, [gradient])
    return measured, result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Profile the copies that a missing transform rule causes.")
    parser.add_argument("--place", choices=["gpu", "simulated"], default=best_device())
    parser.add_argument("--mode", choices=["compiled", "reference"], default="reference")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    for fill in FILLS:
        print(f"\n=== {fill} on {arguments.place}, {arguments.steps} steps ===\n")
        profile(fill, **vars(arguments))
