"""Starting real ranks on this machine, where they talk through shared memory."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import ROOT

TIMEOUT_SECONDS = 120


def environment(**more):
    paths = [ROOT / "tests", ROOT / "samples", *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return inherited | {"PYTHONPATH": os.pathsep.join(map(str, paths)), **more}


def launch(ranks, *arguments):
    """Runs Python with `arguments` on each rank. The launcher itself kills a job that hangs."""
    # Unlike MPICH's usual launcher, this one listens on no port.
    mpiexec = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent)
    if mpiexec is None:
        pytest.skip("this needs the mpich wheel, which is in the test extra")
    with tempfile.NamedTemporaryFile() as log:
        # The launcher drops output when it ends a job, so the ranks write to a file.
        redirected = ["/bin/sh", "-c", 'exec "$@" >>"$0" 2>&1', log.name, sys.executable]
        job = subprocess.run(
            [mpiexec, "-n", str(ranks), *redirected, *map(str, arguments)],
            env=environment(MPIEXEC_TIMEOUT=str(TIMEOUT_SECONDS), UCX_TLS="self,sm", FI_PROVIDER="shm"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIMEOUT_SECONDS + 30,
        )
        output = log.read().decode(errors="replace")
    assert b"Timeout" not in job.stdout, f"the job hung:\n{output}"
    return subprocess.CompletedProcess(job.args, job.returncode, output)
