"""Programs of a few ops, and ways to look at their state, for the tests of the executor."""

import numpy as np

import oarlock
from oarlock import static

X = np.array([[1, 2, 3], [4, 5, 6]], np.float32)


def doubled():
    return static.data("x", [None, 3]) * 2


def counter(name="count", shape=(2,)):
    """State that goes up by one in each run."""
    count = static.create_global_var(list(shape), 0.0, "float32", persistable=True, name=name)
    return oarlock.assign(count + 1, output=count)


def start(executor, **options):
    executor.run(static.default_startup_program(), **options)


def tensor(name, scope=None):
    return (static.global_scope() if scope is None else scope).find_var(name).get_tensor()


def whole_state():
    variables = static.default_main_program().list_vars()
    return {each.name: np.array(tensor(each.name)) for each in variables if each.persistable}


def classifier(features=3, hidden=5):
    """The loss of a small network that has random weights, noisy inputs and an optimizer."""
    x = static.data("x", [None, features])
    noisy = x + oarlock.randn(oarlock.shape(x)) * 0.1
    logits = static.nn.fc(static.nn.fc(noisy, hidden, activation="tanh"), 4)
    loss = oarlock.nn.functional.cross_entropy(logits, static.data("label", [None], "int64"))
    oarlock.optimizer.Adam(learning_rate=0.01).minimize(loss)
    return loss
