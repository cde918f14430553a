"""A small training run and the state that it holds, for tests of checkpoints and their child processes."""

import numpy as np

import oarlock
from oarlock import nn, static
from oarlock.optimizer import lr

X = np.linspace(-1, 2, 12, dtype="float32").reshape(4, 3) ** 3


class Training:
    def __init__(self, executor, width=3, scheduler=None, startup=True):
        layers = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1D(width), nn.Dropout(0.3))
        self.loss = oarlock.square(layers(static.data("x", [None, 3])) - 1).mean()
        self.scheduler = scheduler or lr.LinearWarmup(lr.StepDecay(0.1, 2, 0.5), 1, 0.01, 0.1)
        oarlock.optimizer.Adam(self.scheduler).minimize(self.loss)
        self.executor, self.program = executor, static.default_main_program()
        if startup:
            executor.run(static.default_startup_program())

    def steps(self, count):
        losses = []
        for _ in range(count):
            losses.append(float(self.executor.run(self.program, {"x": X}, [self.loss])[0]))
            self.scheduler.step()
        return losses


def held():
    variables = static.global_scope().variables
    return {name: np.array(each.tensor).tobytes().hex() for name, each in variables.items()}


def hold(name, array):
    """Declares state, and gives it a value."""
    static.default_main_program().global_block().create_var(name, array.shape, array.dtype, persistable=True)
    static.global_scope().var(name).get_tensor().set(array)
