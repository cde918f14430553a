"""Random nested control flow: compiled against reference mode, and its gradient against differences."""

import numpy as np
from numpy.testing import assert_allclose

from oarlock import static
from support.random_control_flow import RandomControlFlow
from support.small_programs import start


def pytest_generate_tests(metafunc):
    """Each program costs about as much as ten of the straight-line random graphs."""
    first, count = (metafunc.config.getoption(each) for each in ("--first-seed", "--random-graphs"))
    metafunc.parametrize("seed", range(first, first + count // 10))


def test_compiled_control_flow_agrees_with_reference_mode(place, seed):
    program = RandomControlFlow(seed)
    loss = sum(each.sin().sum() for each in program.results)
    gradients = static.gradients(loss, [program.x, program.sequence, *program.weights])
    compiled, reference = static.Executor(place), static.Executor("cpu", mode="reference")
    start(reference)
    for fetches in (program.results, [loss, *(each for each in gradients if each is not None)]):
        for limit in (3, 0, 1):
            feed = program.feed(limit)
            found, expected = (each.run(feed=feed, fetch_list=fetches) for each in (compiled, reference))
            for ours, theirs in zip(found, expected, strict=True):
                assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10)

    if gradients[0] is not None:
        feed, direction = program.feed(2), np.random.default_rng(seed).normal(size=(2, 4))
        above, below = (
            reference.run(feed=feed | {"x": feed["x"] + step * direction}, fetch_list=[loss])[0]
            for step in (1e-6, -1e-6)
        )
        slope = np.sum(compiled.run(feed=feed, fetch_list=fetches)[1] * direction)
        assert_allclose(slope, (above - below) / 2e-6, rtol=1e-4, atol=1e-6)
