"""Starting real ranks on this machine, where they talk through shared memory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 120


def environment(**more):
    paths = [ROOT / "tests", ROOT / "samples", *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return inherited | {"PYTHONPATH": os.pathsep.join(map(str, paths)), **more}


def launch(ranks, *arguments):
    """Runs Python with `arguments` on each rank. The launcher itself kills a job that hangs."""
    mpiexec = shutil.which("mpiexec.hydra", path=Path(sys.executable).parent)
    if mpiexec is None:
        pytest.skip("this needs the mpich wheel, which is in the test extra")
    command = [
        mpiexec,
        "-launcher",
        "fork",
        "-hosts",
        "127.0.0.1",
        "-localhost",
        "127.0.0.1",
        "-n",
        str(ranks),
    ]
    job = subprocess.run(
        [*command, sys.executable, *map(str, arguments)],
        env=environment(MPIEXEC_TIMEOUT=str(TIMEOUT_SECONDS), UCX_TLS="self,sm", FI_PROVIDER="shm"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_SECONDS + 30,
    )
    assert "timed out" not in job.stdout.lower(), job.stdout
    return job
