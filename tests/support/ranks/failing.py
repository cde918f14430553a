"""A Paddle script, for `oarlock script`, in which rank 1 goes wrong in the way that its argument names."""

import os
import signal
import sys

import numpy as np
import paddle
from paddle.distributed import fleet

# A background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
fault = sys.argv[1] if paddle.distributed.get_rank() == 1 else None
if fault == "before joining":
    raise FileNotFoundError("this rank has no data")
paddle.enable_static()
fleet.init(is_collective=True)
ids = paddle.static.data("ids", [None], "int64")
vectors = paddle.static.nn.embedding(ids, [10, 4])
loss = paddle.static.nn.fc(vectors, 3 if fault == "another shape" else 2).mean()
strategy = fleet.DistributedStrategy()
strategy.fuse_all_reduce_ops = fault != "other buckets"
fleet.distributed_optimizer(paddle.optimizer.SGD(0.1), strategy).minimize(loss)
executor = paddle.static.Executor(mode="reference")
executor.run(paddle.static.default_startup_program())
for step in range(4):
    now = fault if step == 2 else None
    if now == "exit":
        sys.exit("this rank gives up")
    if now == "fewer steps":
        break
    if now == "out of turn":
        fleet.barrier_worker()
    if now in ("SIGKILL", "SIGINT"):
        os.kill(os.getpid(), getattr(signal, now))
    executor.run(feed={"ids": np.array([1, 99 if now == "bad index" else 2])})
else:
    print("took every step")
