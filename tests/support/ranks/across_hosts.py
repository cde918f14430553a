"""What the ranks on two hosts do, besides `healthy`. The first argument names a function."""

import os
import pickle
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np

import oarlock
from oarlock import distributed, optimizer, static
from oarlock.distributed import fleet
from support.ranks import faults, hosts
from support.ranks.cases import fresh, layers, linear, share, stored, strategy

WIDTH, MERGED_STEPS, UPDATES, OVERFLOWING_STEP, FIRST_SCALE = 1024, 3, 5, 4, 256.0
# The simulated place rounds to float16, as a GPU does. A CPU with no hardware for that keeps float32.
OVERFLOWING_TARGETS = {"simulated": 1e5, "cpu": 1e38}


def mixed_and_merged(place):
    """In one step the batch's last row, which only the last rank has, overflows."""
    with fresh():
        fleet.init(is_collective=True)
        oarlock.seed(1 + distributed.get_rank())
        settings = strategy(
            amp=True,
            amp_configs={"init_loss_scaling": FIRST_SCALE, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5},
            gradient_merge=True,
            gradient_merge_configs={"k_steps": MERGED_STEPS},
        )
        trainer = fleet.distributed_optimizer(optimizer.Momentum(0.01), settings)
        _, pairs = trainer.minimize(layers(width=WIDTH))
        executor, parameters = static.Executor(place), [each for each, _ in pairs]
        executor.run(static.default_startup_program())
        weights, scales, overflows = [stored(parameters)], [], []
        for step in range(MERGED_STEPS * UPDATES):
            feed = share(step)
            if step == OVERFLOWING_STEP and distributed.get_rank() == distributed.get_world_size() - 1:
                feed["y"][-1] = OVERFLOWING_TARGETS[place]
            # A gradient that is merged stays the rank's own.
            (gradient,) = executor.run(feed=feed, fetch_list=[pairs[0][1]])
            if not np.isfinite(gradient).all():
                overflows.append(step)
            if (step + 1) % MERGED_STEPS == 0:
                weights.append(stored(parameters))
                scales += [each.item() for each in stored([trainer.get_loss_scaling()]).values()]
        return {"weights": weights, "scales": scales, "overflows": overflows}


def train(place, folder):
    from mpi4py import MPI

    found = mixed_and_merged(place) | {"host": socket.gethostname(), "library": MPI.get_vendor()}
    Path(folder, f"rank-{distributed.get_rank()}").write_bytes(pickle.dumps(found))


def fail(fault):
    """The last rank, which is alone on its host, goes wrong. No error is caught."""
    is_last = distributed.get_rank() == distributed.get_world_size() - 1
    if fault == "never starts":
        os.environ["PADDLE_PG_TIMEOUT"] = "5000"
        time.sleep(1000 if is_last else 0)
    fleet.init(is_collective=True)
    step = faults.trainer_of(linear())
    step()
    fleet.barrier_worker()
    os.environ["PADDLE_PG_TIMEOUT"] = "5000"
    if is_last:
        if fault == "sleeps":
            time.sleep(1000)
        elif fault == "stops":
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            time.sleep(1)  # For the barrier's last message to leave.
            hosts.ip("link", "set", hosts.LINK, "down")
    step()
    print("took every step")


if __name__ == "__main__":
    {"train": train, "fail": fail}[sys.argv[1]](*sys.argv[2:])
