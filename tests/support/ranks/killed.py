"""The sample twice: to its end, and with rank 1 killed in the middle of the third epoch."""

import itertools
import os
import signal
import sys

import train_data_parallel

from oarlock import distributed, static
from support.ranks.cases import fresh
from support.ranks.economy import share_work

runs, run = itertools.count(), static.Executor.run


def run_or_die(*arguments, **options):
    if next(runs) == 55 and distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return run(*arguments, **options)


# A background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
share_work(sys.argv[1])
with fresh():
    train_data_parallel.train("cpu", 4, os.path.join(sys.argv[1], "unbroken"))
static.Executor.run = run_or_die
train_data_parallel.train("cpu", 4, os.path.join(sys.argv[1], "broken"))
