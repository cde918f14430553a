"""Running one script under Paddle 3.3, in its default mode (PIR), and under Oarlock."""

import numpy as np
import pytest

import oarlock

paddle = pytest.importorskip("paddle")
paddle.enable_static()


def run(framework, executor, script, steps=1):
    """Builds `script(framework, tensor)`, where `tensor` feeds an array, and returns every fetch."""
    static, feed = framework.static, {}

    def tensor(values, dtype=None):
        name, array = f"input{len(feed)}", np.array(values, dtype)
        feed[name] = array
        variable = static.data(name, list(array.shape), array.dtype.name)
        variable.stop_gradient = array.dtype.kind != "f"
        return variable

    main, startup = static.Program(), static.Program()
    with static.scope_guard(static.Scope()):
        with static.program_guard(main, startup), framework.utils.unique_name.guard():
            fetches = script(framework, tensor)
        executor.run(startup)
        return [result for _ in range(steps) for result in executor.run(main, feed, fetches)]


def assert_same(executor, script, steps=1, rtol=2e-5, atol=1e-6):
    theirs = run(paddle, paddle.static.Executor(paddle.CPUPlace()), script, steps)
    for ours, expected in zip(run(oarlock, executor, script, steps), theirs, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=rtol, atol=atol, strict=True)


def with_gradient(function, values):
    def script(p, tensor):
        x = tensor(values)
        result = function(p, x, tensor)
        return [result, *p.static.gradients(result * result + result, x)]

    return script
