"""Whole Paddle scripts run unedited. tests/peers/test_script_parity.py holds Paddle to the same outputs."""

import subprocess
import sys

import numpy as np
import pytest

from support.script_outputs import PADDLE_PRINTS, SCRIPTS, assert_same_report, printed_by

RUNNER = ("-m", "oarlock", "script")


@pytest.mark.parametrize("name", PADDLE_PRINTS)
def test_a_script_prints_what_it_does_under_paddle(name, tmp_path):
    assert_same_report(printed_by(name, tmp_path, RUNNER), PADDLE_PRINTS[name][1])


def test_the_fluid_regression_is_gradient_descent(tmp_path):
    rng = np.random.RandomState(0)
    features = rng.normal(size=(240, 6))
    prices = features @ np.arange(1.0, 7.0) + 10 + rng.normal(scale=0.1, size=240)
    rows, weights, lines = np.c_[features, np.ones(240)], np.zeros(7), []
    for number in range(5):
        for batch in np.arange(200).reshape(10, 20):
            errors = rows[batch] @ weights - prices[batch]
            weights -= 0.05 * 2 * errors @ rows[batch] / 20
        test_cost = np.mean((rows[200:] @ weights - prices[200:]) ** 2)
        lines.append(f"pass {number}: train cost {np.mean(errors**2):.6f}, test cost {test_cost:.6f}")
    lines += ["estimates:", *(f"{value:.6f}" for value in rows[-3:] @ weights)]
    assert_same_report(printed_by("fluid_regression", tmp_path, RUNNER), "\n".join(lines))


def test_the_check_finds_nothing_in_the_scripts(tmp_path):
    names = {path.stem for path in SCRIPTS.glob("*.py")}
    assert names == {*PADDLE_PRINTS, "fluid_regression"}
    (every := tmp_path / "every.py").write_text(f"import {', '.join(names)}")
    command = [sys.executable, *RUNNER, "--check", every]
    done = subprocess.run(command, cwd=SCRIPTS, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("", f"oarlock: note: found no problems in {len(names) + 1} files\n")
