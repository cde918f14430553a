"""The command that checks a GPU, tried on the emulated one. Reference mode on the CPU is its peer."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / ".ci" / "check_gpu.py"


def check(*arguments):
    command = [sys.executable, SCRIPT, "--emulated", "--only", "inference", "--seconds=0.01", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_row_is_checked_timed_and_profiled():
    result = check("--workloads", "chain_100", "--engines", "oarlock", "oarlock-reference", "--profile")
    assert result.returncode == 0, result.stderr
    assert re.search(
        r"^chain_100 +16 +oarlock .* 1\.00 .*\n +oarlock-reference ", result.stdout, re.MULTILINE
    )
    assert "Time by kernel" in result.stdout


def test_an_engine_that_does_not_start_in_time_fails_the_part():
    result = check("--workloads", "one_op", "--engines", "oarlock", "--start-limit=0")
    assert result.returncode == 1
    assert "Failed: one_op on oarlock\nFailed parts: inference" in result.stderr
