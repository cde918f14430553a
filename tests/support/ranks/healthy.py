"""What the ranks of a healthy job do. Each pickles its findings into the folder that it is given."""

import os
import pickle
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

import oarlock
from oarlock import distributed, io, nn, optimizer, static
from oarlock.distributed import ReduceOp, fleet
from oarlock.fluid import profiler
from oarlock.kernels.collectives import transport
from oarlock.kernels.collectives.membership import current_job
from support.ranks.cases import (
    CASES,
    MERGED,
    SUMMED,
    UNFUSED,
    embedding,
    fresh,
    layers,
    linear,
    normalized_and_dropped,
    share,
    stored,
    strategy,
    trained,
)
from support.ranks.economy import share_work

REDUCED = ("float32", "float64", "float16", "bfloat16", "int16", "int64", "uint8")
# Parameters of `embedding("cpu")`: one on the host, one on the executor's place.
TWO_PLACES = ("embedding_0.w_0", "fc_0.w_0")


def own_values(rank):
    return np.array([[1, 2, 3], [3, 1, 2]]) + rank


def collectives(place="cpu", mode="compiled", dtypes=REDUCED):
    rank, ranks, results = distributed.get_rank(), distributed.get_world_size(), {}
    x = static.data("x", [None, 3])
    x.stop_gradient = False
    for dtype in dtypes:
        for op in ReduceOp:
            if op != ReduceOp.AVG or "float" in dtype:
                distributed.all_reduce(results.setdefault((op.name, dtype), x.astype(dtype).clone()), op)
    results["large mean"] = oarlock.full([], 60000, "float16")
    distributed.all_reduce(results["large mean"], ReduceOp.AVG)
    distributed.broadcast(results.setdefault("broadcast", x > 3), ranks - 1)
    distributed.all_gather(gathered := [], x)
    results["gathered"] = oarlock.stack(gathered)
    (results["gradient"],) = static.gradients(results["SUM", "float32"] * (rank + 1), x)
    fetched = static.Executor(place, mode).run(
        feed={"x": own_values(rank).astype("float32")}, fetch_list=[*results.values()]
    )
    return dict(zip(results, fetched, strict=True))


def assert_collectives(results, ranks):
    results, every = dict(results), np.stack([own_values(rank) for rank in range(ranks)])
    assert results.pop("large mean") == 60000
    np.testing.assert_array_equal(results.pop("broadcast"), every[-1] > 3, strict=True)
    np.testing.assert_array_equal(results.pop("gathered"), every)
    np.testing.assert_array_equal(results.pop("gradient"), np.full((2, 3), sum(range(ranks + 1))))
    for (op, dtype), result in results.items():
        assert result.dtype.name == dtype
        np.testing.assert_array_equal(result, getattr(every, op.lower().replace("avg", "mean"))(0), op)


def between_steps(folder):
    rank = distributed.get_rank()
    distributed.all_gather_object(objects := [], "x" * rank)
    distributed.broadcast_object_list(sent := [{"from": rank}], 1)
    (folder / f"arrived-{rank}").touch()
    fleet.barrier_worker()
    try:
        fleet.DistributedStrategy().build_strategy.sync_batch_norm = is_synchronised = True
    except NotImplementedError:
        is_synchronised = False
    return {
        "is synchronised": is_synchronised,
        "as Paddle says": (os.environ["PADDLE_TRAINER_ID"], os.environ["PADDLE_TRAINERS_NUM"]),
        "places": [each.device_id for each in static.cuda_places()],
        "objects": objects,
        "sent": sent,
        "largest": fleet.util.all_reduce([rank, -rank], "max").tolist(),
        "arrived": len([*folder.glob("arrived-*")]),
        "numbers": (fleet.worker_index(), fleet.worker_num(), distributed.ParallelEnv().device_id),
        "samples": [each for batch in io.DistributedBatchSampler(range(12), 2) for each in batch],
        "threads": oarlock.get_num_threads(),
    }


def reports(folder):
    loss = layers() + embedding_beside()
    main = static.default_main_program()
    fleet.distributed_optimizer(optimizer.SGD(0.1), strategy(last_comm_group_size_MB=0.0005)).minimize(loss)
    executor = static.Executor()
    executor.run(static.default_startup_program())
    with profiler.profiler("CPU", None, None) as profile:
        (gradient,) = executor.run(feed=share(0), fetch_list=["fc_0.w_0@GRAD"])
    # Neither of these waits for the other ranks.
    if fleet.is_first_worker():
        executor.run(main.clone(for_test=True), share(0), [loss])
    fleet.save_inference_model(executor, folder, ["x", "y", "ids"], [loss])
    fleet.save_persistables(executor, folder)
    plans = {place: static.plan(main, place, [loss]) for place in ("cpu", "gpu")}
    static.dump(plans["cpu"], dump := folder / f"plan-{distributed.get_rank()}.dot")
    return {
        "gradient": gradient,
        "steps": [
            getattr(each, "type", None) or [node.type for node in each.nodes] for each in plans["cpu"].steps
        ],
        "in place": [*plans["cpu"].segments[-1].updates],
        "text": str(plans["cpu"]),
        "dump": dump.read_text(),
        "profile": [row.path[0] for row in profile.rows()],
        "copied": [
            each.var for each in plans["gpu"].transforms if each.kind == "place" and each.op != "fetch"
        ],
        "test ops": [op.type for op in main.clone(for_test=True).global_block().ops],
    }


def embedding_beside():
    return static.nn.embedding(static.data("ids", [None, 3], "int64"), [50, 4], is_sparse=True).mean()


def merged_steps():
    """The ops in the profile of a step that only adds its gradients, and of the next, which updates."""
    loss = normalized_and_dropped()
    fleet.distributed_optimizer(optimizer.SGD(0.1), strategy(**MERGED)).minimize(loss)
    executor, found = static.Executor("cpu", "reference"), []
    executor.run(static.default_startup_program())
    for step in range(2):
        with profiler.profiler("CPU", None, None) as profile:
            executor.run(feed=share(step))
        found.append({name for row in profile.rows() for name in row.path})
    return found


def overlap():
    """Whether the first bucket arrives while the backward pass goes on, with no call of its own to MPI."""
    arrived = []

    def watch(_, gradient):
        deadline = time.monotonic() + 20
        while not (is_idle := current_job().is_idle) and time.monotonic() < deadline:
            time.sleep(0.001)
        arrived.append(is_idle)
        return gradient

    hidden = static.nn.fc(static.data("x", [None, 16]), 512)
    passed = static.default_main_program().global_block().create_var(shape=hidden.shape)
    static.py_func(lambda x: x, hidden, passed, watch, skip_vars_in_backward_input=[passed])
    loss = static.nn.fc(static.nn.fc(passed, 512), 512).mean()
    fleet.distributed_optimizer(optimizer.SGD(0.1), strategy(**UNFUSED)).minimize(loss)
    executor = static.Executor()
    executor.run(static.default_startup_program())
    for step in range(2):
        executor.run(feed=share(step))
    return arrived, [op.type for op in static.default_main_program().global_block().ops]


def later_weights():
    """Only one rank sets a weight: before the first step, and then between two."""
    rate = optimizer.lr.ExponentialDecay(0.01, 0.5)
    fleet.distributed_optimizer(optimizer.Adam(rate), strategy(**SUMMED)).minimize(embedding())
    executor, main, found = static.Executor(), static.default_main_program(), []
    executor.run(static.default_startup_program())
    for value in (1, 2):
        if distributed.get_rank() == 1:
            static.global_scope().find_var("fc_0.b_0").get_tensor().set(np.float32([value]))
            rate.step()
        try:
            executor.run(feed=share(0))
        except ValueError as error:
            distributed.broadcast_state(main, src=1)
            found.append((str(error), stored(main.all_parameters())["fc_0.b_0"].item(), rate.last_epoch))
        for step in range(3):
            executor.run(feed=share(step))
    return found, stored(main.all_parameters())


def differences(place, mode):
    """The errors of the steps that follow a change on rank 1 alone."""
    trainer = fleet.distributed_optimizer(optimizer.SGD(0.25))
    trainer.minimize(linear())
    executor, main, errors = static.Executor(place, mode), static.default_main_program(), []
    executor.run(static.default_startup_program())
    bias = main.global_block().var("fc_0.b_0")
    for change in (
        lambda: bias.set_value(np.ones(1)),
        lambda: main.set_state_dict({**main.state_dict(), bias.name: np.ones(1)}),
        lambda: trainer.set_lr(0.5),
    ):
        # Weights that are set in one step after another must not pass for those of a plan that copies.
        for step in range(2):
            bias.set_value(np.zeros(1))
            executor.run(feed=share(step))
        if distributed.get_rank() == 1:
            change()
        try:
            executor.run(feed=share(0))
        except ValueError as error:
            errors.append(str(error))
            distributed.broadcast_state(main)
    return errors


def optimizer_differences(place, mode):
    """The errors of steps in which rank 1 alone has another moment, stored rate or fed factor."""
    rate, factor = static.create_global_var([1], 0.25, "float32", True), static.data("factor", [])
    adam = optimizer.Adam(rate * factor)
    fleet.distributed_optimizer(adam).minimize(embedding("cpu"))
    executor, main, errors = static.Executor(place, mode), static.default_main_program(), []
    executor.run(static.default_startup_program())
    names = [next(each for each in adam.state_dict() if f"{stem}_moment1" in each) for stem in TWO_PLACES]
    for name in (*names, rate.name, None):
        for step in range(3):
            executor.run(feed=share(step) | {"factor": 1})
        before, is_odd = stored(main.all_parameters()), distributed.get_rank() == 1
        if is_odd and name:
            tensor = static.global_scope().find_var(name).get_tensor()
            tensor.set(np.array(tensor) + 0.25)
        try:
            executor.run(feed=share(0) | {"factor": 3 if is_odd and not name else 1})
        except ValueError as error:
            errors.append(str(error))
            np.testing.assert_equal(stored(main.all_parameters()), before)
            distributed.broadcast_state(main)
    return errors


class ShortMessages:
    """A communicator whose counts and offsets end at `MOST_BYTES`, as those of MPI 3.1 do at 2 GiB."""

    MOST_BYTES = 16

    def __init__(self, communicator):
        self._communicator = communicator

    def __getattr__(self, name):
        def call(*arguments):
            buffers = [each[0] if isinstance(each, list) else each for each in arguments]
            assert all(getattr(each, "nbytes", 0) <= self.MOST_BYTES for each in buffers), name
            return getattr(self._communicator, name)(*arguments)

        return call


def in_short_messages(folder):
    with (
        mock.patch.object(job := current_job(), "data", ShortMessages(job.data)),
        mock.patch.object(transport, "_MOST_MESSAGE_BYTES", ShortMessages.MOST_BYTES),
    ):
        found = collectives("cpu", "reference"), between_steps(folder), trained("sparse_lazy_adam_uneven")
        with fresh():
            return *found, later_weights()


def two_optimizers_and_a_branch():
    """Only rank 0 takes the branch that draws, and has a gradient for its layer."""
    x, first, second = static.data("x", [None, 16]), nn.Linear(16, 16), nn.Linear(16, 1)
    is_first = static.data("is_first", [], "bool")
    for layer in (first, second):
        hidden = static.nn.cond(is_first, lambda: nn.functional.dropout(first(x)), lambda: x)
        trainer = fleet.distributed_optimizer(optimizer.SGD(0.1, parameters=layer.parameters()))
        trainer.minimize(second(hidden).square().mean())
    executor = static.Executor(mode="reference")
    executor.run(static.default_startup_program())
    state = [each for each in static.default_main_program().list_vars() if each.persistable]
    before = stored(state)
    executor.run(feed=share(0) | {"is_first": np.array(fleet.is_first_worker())})
    return before, stored(state)


def resumable(folder, steps, load=None, seed=0):
    """With dropout, batch norm and a schedule. Every rank saves to `all`, and rank 0 also to `first`."""
    with fresh():
        oarlock.seed(seed + distributed.get_rank())
        x, y = static.data("x", [None, 16]), static.data("y", [None, 1])
        mask = nn.functional.dropout(oarlock.ones([64]), 0.5)
        hidden = static.nn.fc(static.nn.batch_norm(x, moving_mean_name="mean"), 64) * mask
        rate = optimizer.lr.ExponentialDecay(0.01, 0.9)
        fleet.distributed_optimizer(optimizer.Adam(rate)).minimize(
            nn.functional.mse_loss(static.nn.fc(hidden, 1), y)
        )
        executor, main, masks = static.Executor(), static.default_main_program(), []
        if load:
            static.load(main, folder / load)
        else:
            executor.run(static.default_startup_program())
        for step in steps:
            masks += executor.run(feed=share(step), fetch_list=[mask])
            rate.step()
            if step == 1:
                static.save(main, folder / "all")
                if fleet.is_first_worker():
                    static.save(main, folder / "first")
        return masks, stored(each for each in main.list_vars() if each.persistable)


def main(folder):
    share_work(folder)
    fleet.init(is_collective=True)
    found = {name: trained(name) for name in CASES}
    parts = {
        "collectives": collectives,
        "collectives on a device": lambda: collectives("simulated", "reference"),
        "between steps": lambda: between_steps(folder),
        "reports": lambda: reports(folder),
        "overlap": overlap,
        "merged steps": merged_steps,
        "later weights": later_weights,
        "differences": lambda: differences("cpu", "compiled"),
        "differences on a device": lambda: differences("simulated", "reference"),
        "optimizer differences": lambda: optimizer_differences("cpu", "compiled"),
        "optimizer differences on a device": lambda: optimizer_differences("simulated", "reference"),
        "short messages": lambda: in_short_messages(folder),
        "branch": two_optimizers_and_a_branch,
        "unbroken": lambda: resumable(folder, range(4)),
        "all": lambda: resumable(folder, range(2, 4), "all", seed=7),
        "first": lambda: resumable(folder, range(2, 4), "first", seed=8),
    }
    for name, part in parts.items():
        with fresh():
            found[name] = part()
    (folder / f"rank-{distributed.get_rank()}").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
