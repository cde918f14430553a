"""Whatever op Paddle saves for a function that Oarlock has, Oarlock can load."""

import inspect
import os
import re
import subprocess
import sys

import numpy as np
import paddle_calls
import pytest
from paddle_calls import ARRAYS, DRAWS, FEEDS, TABLE, calls

import oarlock
from oarlock import static

WITHOUT_A_CALL = {
    # These answer while the program is built.
    *(
        "broadcast_shape",
        "broadcast_shapes",
        "finfo",
        "iinfo",
        "is_floating_point",
        "is_integer",
        "is_tensor",
    ),
    # Paddle cannot put these in a static program for the CPU.
    *("view", "view_as", "F.rms_norm"),
}


def test_every_function_has_a_call():
    modules = {"": oarlock.tensor, "linalg.": oarlock.linalg, "F.": oarlock.nn.functional}
    ours = {
        prefix + name
        for prefix, module in modules.items()
        for name in module.__all__
        if inspect.isroutine(getattr(module, name))
    }
    called = set(re.findall(r"([\w.]+)\(", " ".join(calls(ARRAYS))))
    called |= {call.partition("(")[0] for call in calls(TABLE + DRAWS)}
    assert ours - {each.removeprefix("tensor.") for each in called} == WITHOUT_A_CALL


@pytest.mark.parametrize(("suffix", "least"), [(".json", 510), (".pdmodel", 380)])
def test_the_calls_that_paddle_saved_give_its_results(suffix, least, tmp_path):
    environment = os.environ | {"FLAGS_enable_pir_api": str(int(suffix == ".json"))}
    command = [sys.executable, paddle_calls.__file__, tmp_path]
    child = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert child.returncode == 0, child.stderr
    executor, expected, results = static.Executor(oarlock.CPUPlace(), mode="reference"), {}, {}
    for path in tmp_path.glob(f"*{suffix}"):
        expected |= (theirs := dict(np.load(path.with_suffix(".npz"))))
        program, fed, fetches = static.load_inference_model(path, executor)
        results.update(
            zip(theirs, executor.run(program, {name: FEEDS[name] for name in fed}, fetches), strict=True)
        )
    assert len(results) >= least
    drawn, different = calls(DRAWS), {}
    for name, ours in results.items():
        theirs = expected[name]
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or not (
            name.partition(" #")[0] in drawn or np.allclose(ours, theirs, 1e-4, 1e-5, equal_nan=True)
        ):
            different[name] = ours, theirs
    assert not different
    assert np.all(abs(results["uniform([2, 3], 'float64', 5.0, 6.0) #0"] - 5.5) <= 0.5)
    assert np.all(abs(results["normal(5.0, 0.01, [2]) #0"] - 5) < 0.1)
    assert set(results["randint(3, 5, [2], 'int32') #0"]) <= {3, 4}
    assert sorted(results["randperm(4) #0"]) == [0, 1, 2, 3]
