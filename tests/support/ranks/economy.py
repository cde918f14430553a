"""Keeps the ranks of a test from each repeating the same expensive work."""

import fcntl
import gc
import os
from pathlib import Path

from oarlock import distributed
from oarlock.kernels.cpu import compiler
from oarlock.kernels.cpu.codegen import jit


def share_work(folder):
    """Ranks compile one at a time, so all but the first find a kernel on disk. Only rank 0 verifies plans."""
    lock, compile_together = os.open(Path(folder, "compiling"), os.O_CREAT), jit.compile_together

    def one_at_a_time(*arguments):
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return compile_together(*arguments)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)

    jit.compile_together = compiler.compile_together = one_at_a_time
    if distributed.get_rank():
        os.environ.pop("OARLOCK_VERIFY", None)
    gc.disable()
