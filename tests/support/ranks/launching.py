"""Starting real ranks on this machine, where they talk through shared memory."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import ROOT

TIMEOUT_SECONDS = 300


def environment(**more):
    paths = [ROOT / "tests", ROOT / "samples", *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return inherited | {"PYTHONPATH": os.pathsep.join(map(str, paths)), **more}


def launch(ranks, *arguments, **variables):
    """Runs Python with `arguments` on each rank. The launcher itself kills a job that hangs."""
    # Unlike MPICH's usual launcher, this one listens on no port.
    mpiexec = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent)
    if mpiexec is None:
        pytest.skip("this needs the mpich wheel, which is in the test extra")
    variables |= {"MPIEXEC_TIMEOUT": str(TIMEOUT_SECONDS), "UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
    # The launcher starts only once its input is closed.
    held = ["/bin/sh", "-c", 'read _; exec "$@"', "sh", mpiexec, "-n", str(ranks)]
    with tempfile.NamedTemporaryFile() as log:
        with subprocess.Popen(
            [*held, *python_writing_to(log.name), *map(str, arguments)],
            env=environment(**variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as job:
            shared_memory_of(job.pid).unlink(missing_ok=True)
            try:
                report, _ = job.communicate(timeout=TIMEOUT_SECONDS + 30)
            finally:
                job.kill()
                shared_memory_of(job.pid).unlink(missing_ok=True)
        output = log.read().decode(errors="replace")
    assert b"Timeout" not in report, f"the job hung:\n{output}"
    return subprocess.CompletedProcess(job.args, job.returncode, output)


def python_writing_to(log):
    """A launcher drops output when it ends a job, so the ranks write to a file."""
    return ["/bin/sh", "-c", 'exec "$@" >>"$0" 2>&1', str(log), sys.executable]


def shared_memory_of(launcher):
    """The file that MPICH's ranks share, which it names by a hash (FNV-1a) of that process id.

    A job that is aborted leaves it behind. A later job whose launcher gets the same id would take it for its
    own, and fail inside MPI_Init.
    """
    digest = 0x811C9DC5
    for byte in f"kvs_{launcher}_0".encode():
        digest = (digest ^ byte) * 0x01000193 % 2**32
    return Path(f"/dev/shm/mpich_shm_{digest:x}_0")


def findings(folder, ranks):
    """What the ranks have pickled: for each part, a list with each rank's."""
    found = [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in range(ranks)]
    return {name: [each[name] for each in found] for name in found[0]}
