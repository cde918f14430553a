"""Faults whose errors three ranks catch, one after another. Each rank pickles what it has found.

A job cannot go on after one, so each gets a job of its own in the same processes.
"""

import ctypes
import functools
import os
import pickle
import signal
import sys
import time
from pathlib import Path

import numpy as np

from oarlock import distributed, optimizer, static
from oarlock.distributed import fleet
from oarlock.kernels.collectives import membership
from support.ranks.cases import MERGED, embedding, fresh, layers, linear, share, stored, strategy
from support.ranks.economy import share_work


def new_job():
    os.environ.pop("PADDLE_PG_TIMEOUT", None)
    membership._job = None
    return membership.current_job()


def error_of(call):
    try:
        call()
    except (RuntimeError, TimeoutError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def trainer_of(loss, place="cpu", mode="reference", **settings):
    fleet.distributed_optimizer(optimizer.Momentum(0.01), strategy(**settings)).minimize(loss)
    executor = static.Executor(place, mode)
    executor.run(static.default_startup_program())
    return lambda: executor.run(feed=share(0))


def state():
    return stored(each for each in static.default_main_program().list_vars() if each.persistable)


def stay_away():
    """Is stuck in the script until a rank has timed out."""
    peers = membership.current_job()._peers
    # On one line, since the error quotes its number.
    while peers.verdict is None: time.sleep(0.01)  # fmt: skip # noqa: E701


def time_out_once_waiting(*ranks):
    """Gives this rank a short timeout, but only once those ranks wait, so that a slow one is not blamed."""
    peers = membership.current_job()._peers
    while not all(peers.call_roll(0.3).get(each, (0, False))[1] for each in ranks):
        pass
    os.environ["PADDLE_PG_TIMEOUT"] = "50"


def with_stuck_ranks(stuck, call):
    """Rank 0 times out. The other ranks get its error, even those that come late."""
    if (rank := distributed.get_rank()) in stuck:
        stay_away()
    elif rank == 0:
        time_out_once_waiting(*set(range(1, distributed.get_world_size())) - stuck)
    return error_of(call)


def stuck_in_training(step, steps_before=1):
    for _ in range(steps_before):
        step()
    before = state()
    error = with_stuck_ranks({1}, step)
    np.testing.assert_equal(state(), before)
    assert error_of(step) == error
    return error


def stuck_in_own_op():
    distributed.all_gather([], static.data("x", [None, 16]))
    return with_stuck_ranks({2}, lambda: static.Executor(mode="reference").run(feed=share(0)))


def stuck_transfer():
    """All ranks arrive, and wait for a message that nobody sends."""
    job = membership.current_job()
    collective = job.start("a transfer", lambda _: [job.data.Irecv(np.empty(1), tag=1)])
    if job.rank == 0:
        time_out_once_waiting(1, 2)
        job._watchdog.seconds = 0.05
    return error_of(lambda: job.finish(collective))


def out_of_turn(is_odd):
    step = trainer_of(linear())
    step()
    return error_of(fleet.barrier_worker if is_odd else step)


def frozen(folder):
    """Rank 2 sleeps with the GIL held. The job must end, but not before rank 1 has saved its state."""
    step = trainer_of(linear())
    step()
    if (rank := distributed.get_rank()) == 2:
        # A background job inherits an ignored SIGINT, with which the launcher ends this sleep.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        ctypes.PyDLL(None).sleep(100)
    if rank == 0:
        time_out_once_waiting(1)
    print(error_of(step), flush=True)
    # The wait at exit is as long as the timeout, which must not be the short one.
    membership.current_job()._watchdog.seconds = 100
    while rank == 1 and 0 not in membership.current_job()._peers.departed:
        time.sleep(0.01)
    static.save(static.default_main_program(), folder / f"saved-by-{rank}")


def main(folder):
    share_work(folder)
    fleet.init(is_collective=True)
    rank, found = distributed.get_rank(), {}
    is_odd, alone = rank == 1, functools.partial(with_stuck_ranks, {1, 2})
    parts = {
        "another shape": lambda: error_of(lambda: trainer_of(layers(width=3 if is_odd else 2))),
        "other buckets": lambda: error_of(trainer_of(linear(), fuse_all_reduce_ops=not is_odd)),
        "out of turn": lambda: out_of_turn(is_odd),
        "step": lambda: stuck_in_training(trainer_of(linear(), mode="compiled")),
        "sparse step": lambda: stuck_in_training(trainer_of(embedding(), "simulated")),
        "merged step": lambda: stuck_in_training(trainer_of(linear(), **MERGED), 3),
        "own op": stuck_in_own_op,
        "startup": lambda: alone(lambda: trainer_of(linear())),
        "barrier": lambda: alone(distributed.barrier),
        "objects": lambda: alone(lambda: fleet.util.all_gather(rank)),
        "array": lambda: alone(lambda: fleet.util.all_reduce([rank])),
        "transfer": stuck_transfer,
    }
    for name, part in parts.items():
        with fresh():
            found[name] = part()
        new_job()
    (folder / f"rank-{rank}").write_bytes(pickle.dumps(found))
    fleet.barrier_worker()
    frozen(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
