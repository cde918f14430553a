"""The sample, with rank 1 killed in the middle of the third epoch."""

import itertools
import os
import signal
import sys

import train_data_parallel

from oarlock import distributed, static

runs, run = itertools.count(), static.Executor.run


def run_or_die(*arguments, **options):
    if next(runs) == 55 and distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return run(*arguments, **options)


static.Executor.run = run_or_die
train_data_parallel.train("cpu", 6, sys.argv[1])
