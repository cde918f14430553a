"""A Paddle script, for `oarlock script`, in which rank 1 goes wrong in the way that its argument names."""

import os
import signal
import sys
import time

import numpy as np
import paddle
from paddle.distributed import fleet

# A background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
fault = sys.argv[1] if paddle.distributed.get_rank() == 1 else None
if fault == "before joining":
    raise FileNotFoundError("this rank has no data")
if sys.argv[1] == "stuck before joining":
    from mpi4py import MPI

    from oarlock.kernels.collectives import membership

    # With MPI started, the timeout can be short without racing the launcher.
    MPI.COMM_WORLD.Barrier()
    os.environ["PADDLE_PG_TIMEOUT"], membership._SHORTEST_TIMER_SECONDS = "200", 0
    # The rank then exits with a status. The soak has the other way, in which it dies of this signal.
    signal.signal(signal.SIGALRM, print)
    time.sleep(1000 if fault else 0)
paddle.enable_static()
fleet.init(is_collective=True)
ids = paddle.static.data("ids", [None], "int64")
vectors = paddle.static.nn.embedding(ids, [10, 4])
fleet.distributed_optimizer(paddle.optimizer.SGD(0.1)).minimize(paddle.static.nn.fc(vectors, 2).mean())
executor = paddle.static.Executor(mode="reference")
executor.run(paddle.static.default_startup_program())
for step in range(4):
    now = fault if step == 2 else None
    if now == "fewer steps":
        break
    if now == "SIGINT":
        os.kill(os.getpid(), signal.SIGINT)
    executor.run(feed={"ids": np.array([1, 99 if now == "bad index" else 2])})
else:
    print("took every step")
