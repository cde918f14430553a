"""Data-parallel training on real MPI ranks. tests/support/ranks/ has what they run."""

import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest

import oarlock
from oarlock import distributed, static
from oarlock.distributed import fleet
from oarlock.kernels.collectives.launcher import read_launch
from oarlock.kernels.cpu.runtime.threads import usable_cores
from support import ROOT
from support.ranks import cases, healthy
from support.ranks.launching import environment, launch

COLLECTIVES = {"all_gather_rows", "all_reduce_start", "all_reduce_wait", "broadcast", "compare_weights"}


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_healthy_job(ranks, tmp_path):
    """One test for each launch, since the workers of a parallel run would each repeat a shared one."""
    job = launch(ranks, "-m", "support.ranks.healthy", tmp_path)
    assert job.returncode == 0, job.stdout
    found = [pickle.loads((tmp_path / f"rank-{rank}").read_bytes()) for rank in range(ranks)]
    by_part = {name: [each[name] for each in found] for name in found[0]}
    for name in cases.CASES:
        cases.assert_as_on_the_whole_batch(name, by_part[name])
    check_against_numpy(*by_part["sgd_float64"][-1])
    for results in (*by_part["collectives"], *by_part["collectives on a device"]):
        healthy.assert_collectives(results, ranks)
    check_between_steps(by_part["between steps"])
    check_reports(by_part["reports"], tmp_path)
    check_overlap(by_part["overlap"])
    for early, updating in by_part["merged steps"]:
        assert COLLECTIVES.isdisjoint(early) and COLLECTIVES - updating == {"all_gather_rows"}
    check_later_weights(by_part["later weights"])
    for after_set, after_load, after_rate in (*by_part["differences"], *by_part["differences on a device"]):
        assert all("different values for 'fc_0.b_0'" in each for each in (after_set, after_load))
        assert "rank 0 has the learning rate 0.25 and rank 1 has 0.5" in after_rate
    for errors in (*by_part["optimizer differences"], *by_part["optimizer differences on a device"]):
        of_table, of_weight, of_stored_rate, of_fed_rate = errors
        assert "different values for 'embedding_0.w_0_moment1" in of_table
        assert "different values for 'fc_0.w_0_moment1" in of_weight
        assert "rank 0 has the learning rate 0.25 and rank 1 has 0.5" in of_stored_rate
        assert "rank 0 has the learning rate 0.25 and rank 1 has 0.75" in of_fed_rate
    check_short_messages(*zip(*by_part["short messages"], strict=True))
    for before, after in by_part["branch"]:
        np.testing.assert_equal((before, after), by_part["branch"][0])
        assert all((before[name] != after[name]).any() for name in before if "learning_rate" not in name)
    check_resuming(by_part["unbroken"], by_part["all"], by_part["first"])


def check_short_messages(collectives, between_steps, trained, later_weights):
    for results in collectives:
        healthy.assert_collectives(results, len(collectives))
    check_between_steps(between_steps)
    cases.assert_as_on_the_whole_batch("sparse_lazy_adam_uneven", trained)
    check_later_weights(later_weights)


def check_against_numpy(before, after):
    weight, bias = before["fc_0.w_0"], before["fc_0.b_0"]
    for batch in map(cases.batch, range(cases.STEPS)):
        slope = 2 * (batch["x"] @ weight + bias - batch["y"]) / cases.BATCH
        weight, bias = weight - 0.1 * batch["x"].T @ slope, bias - 0.1 * slope.sum(0)
    np.testing.assert_allclose(after["fc_0.w_0"], weight, rtol=0, atol=1e-14)
    np.testing.assert_allclose(after["fc_0.b_0"], bias, rtol=0, atol=1e-14)


def check_between_steps(found):
    ranks = len(found)
    assert sorted(sample for each in found for sample in each.pop("samples")) == [*range(12)]
    for rank, each in enumerate(found):
        assert each == {
            "is synchronised": False,
            "as Paddle says": (str(rank), str(ranks)),
            "places": [rank],
            "objects": ["x" * other for other in range(ranks)],
            "sent": [{"from": 1}],
            "largest": [ranks - 1, 0],
            "arrived": ranks,
            "numbers": (rank, ranks, rank),
            "threads": max(1, usable_cores() // ranks),
        }


def check_reports(found, folder):
    report = found[0]
    steps = [each if isinstance(each, str) else "segment" for each in report["steps"]]
    assert steps == [
        *["segment", "all_reduce_start"] * 2,
        *["segment", "all_gather_rows"],
        "compare_weights",
        *["all_reduce_wait"] * 2,
        "segment",
    ]
    assert "matmul" in report["steps"][2] and "matmul" not in report["steps"][-1]
    assert len(report["in place"]) == 7
    assert set(report["copied"]) == {"x", "y", "ids"}
    for name in set(steps) - {"segment"}:
        assert name in report["text"] and name in report["dump"] and name in report["profile"]
    first_start, first_wait = map(report["profile"].index, ["all_reduce_start", "all_reduce_wait"])
    assert "matmul" in " ".join(report["profile"][:first_start]) and first_start < first_wait
    assert report["gradient"].any()
    np.testing.assert_array_equal(report["gradient"], found[-1]["gradient"])
    assert COLLECTIVES.isdisjoint(report["test ops"])
    model, _, _ = static.load_inference_model(folder / "model")
    assert COLLECTIVES.isdisjoint(op.type for op in model.global_block().ops)
    assert "fc_0.w_0" in static.load_program_state(folder / "persistables")


def check_overlap(found):
    for arrived, op_types in found:
        assert arrived == [True, True]
        last_call = len(op_types) - op_types[::-1].index("py_func")
        assert op_types[:last_call].count("all_reduce_start") >= 3
        assert "all_reduce_wait" not in op_types[:last_call]


def check_later_weights(found):
    for errors, weights in found:
        assert [each[1:] for each in errors] == [(1, 1), (2, 2)]
        assert all("ranks 0 and 1 hold different values for 'fc_0.b_0'" in each[0] for each in errors)
        np.testing.assert_equal(weights, found[0][1])


def check_resuming(unbroken, *resumed):
    masks = [mask.tobytes() for own, _ in unbroken for mask in own]
    assert len(set(masks)) == len(masks)
    mean = functools.reduce(lambda old, step: 0.9 * old + 0.1 * cases.batch(step)["x"].mean(0), range(4), 0)
    np.testing.assert_allclose(unbroken[0][1]["mean"], mean, atol=1e-6)
    for rank, (own, state) in enumerate(unbroken):
        np.testing.assert_equal(state, unbroken[0][1])
        for each in resumed:
            np.testing.assert_equal(each[rank], (own[2:], state))


FAULTS = {
    "before joining": ["FileNotFoundError: this rank has no data", "rank 1 has exited"],
    "another shape": ["rank 0: fc_0.w_0 (float32[4, 2])", "rank 1: fc_0.w_0 (float32[4, 3])"],
    "other buckets": [
        "rank 0: all_reduce_start of bucket 1 of 1",
        "rank 1: all_reduce_start of bucket 1 of 3",
    ],
    "out of turn": ["the ranks disagree on what comes next", "rank 1: barrier"],
    "bad index": ["IndexError", "99", "Rank 1 of 2 ends the job"],
    "exit": ["this rank gives up", "rank 1 has exited while rank 0 waits for it in all_reduce_start"],
    "fewer steps": ["rank 1 has exited", "it took fewer steps"],
    "SIGINT": ["KeyboardInterrupt", "Rank 1 of 2 ends the job"],
    # The launcher interrupts the other rank, which must not be deaf to that while it waits.
    "SIGKILL": ["Rank 0 of 2 ends the job"],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_rank_ends_the_job_with_its_error(fault):
    job = launch(2, "-m", "oarlock", "script", ROOT / "tests/support/ranks/failing.py", fault)
    assert job.returncode != 0 and "took every step" not in job.stdout, job.stdout
    assert all(words in job.stdout for words in FAULTS[fault]), job.stdout


def test_the_sample_resumes_a_killed_job_with_the_same_bits(tmp_path):
    sample, options = ROOT / "samples/train_data_parallel.py", ["--epochs", 6, "--checkpoint"]
    unbroken = launch(2, sample, *options, tmp_path / "unbroken")
    assert unbroken.returncode == 0, unbroken.stdout
    assert float(unbroken.stdout.rpartition(": ")[2].strip("%\n")) > 90
    assert launch(2, "-m", "support.ranks.killed", tmp_path / "broken").returncode != 0
    resumed = launch(2, sample, *options, tmp_path / "broken")
    assert resumed.returncode == 0 and "Resuming after epoch 2" in resumed.stdout, resumed.stdout
    np.testing.assert_equal(*(static.load_program_state(tmp_path / name) for name in ("broken", "unbroken")))


WITHOUT_MPI = """
import sys
sys.modules["mpi4py"] = None
import oarlock
assert "oarlock.distributed" not in sys.modules and "oarlock.kernels.collectives" not in sys.modules
from support.ranks import cases
cases.trained("sgd_float64")
"""


def test_without_mpi4py_one_rank_trains_and_several_refuse_to():
    subprocess.run([sys.executable, "-c", WITHOUT_MPI], env=environment(), check=True)
    job = launch(2, "-c", WITHOUT_MPI)
    assert job.returncode != 0 and "they need mpi4py to train together" in job.stdout, job.stdout


def test_a_launcher_of_another_mpi_is_refused():
    pytest.importorskip("mpi4py")
    variables = environment(OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2", UCX_TLS="self,sm")
    script = "import oarlock; oarlock.distributed.init_parallel_env()"
    job = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True, timeout=120
    )
    assert job.returncode != 0 and "has started 2 ranks, but MPI sees 1" in job.stderr, job.stderr


def test_one_rank_builds_the_plain_program():
    fleet.init(is_collective=True)
    built = []
    for wrap in (fleet.distributed_optimizer, lambda plain: plain):
        with cases.fresh():
            loss = cases.layers() + oarlock.rand([])
            trainer = wrap(oarlock.optimizer.Adam(0.25))
            trainer.minimize(loss)
            programs = (static.default_main_program(), static.default_startup_program())
            built.append([(op.type, op.input_arg_names) for each in programs for op in each.block(0).ops])
            assert trainer.get_lr() == 0.25
    assert built[0] == built[1]


def test_collectives_with_one_rank(place, mode):
    healthy.assert_collectives(healthy.collectives(place, mode, ["float32"]), 1)
    assert (distributed.get_rank(), distributed.get_world_size(), fleet.is_first_worker()) == (0, 1, True)


def test_a_saved_model_with_collectives_runs_in_one_process(executor, tmp_path):
    x = static.data("x", [None])
    total = oarlock.ops.apply("all_reduce", x, reduction="sum", label=("x",))
    static.save_inference_model(tmp_path / "model", [x], [total], executor)
    model, _, fetches = static.load_inference_model(tmp_path / "model")
    assert executor.run(model, {"x": np.float32([1, 2])}, fetches)[0].tolist() == [1, 2]


def test_what_launchers_say():
    slurm = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}
    assert read_launch({}) == read_launch({"SLURM_PROCID": "0"}) == (0, 1, 0)
    assert read_launch(slurm) == (1, 2, 0)
    assert read_launch(slurm | {"PMI_RANK": "5", "PMI_SIZE": "8"}) == (5, 8, None)
    assert read_launch({"PMIX_RANK": "3"}) is None
    with pytest.raises(RuntimeError, match="use mpiexec -n 4"):
        read_launch({"PADDLE_TRAINERS_NUM": "4"})


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: fleet.init(), NotImplementedError, "is_collective=True"),
        (lambda x: fleet.distributed_optimizer("adam"), TypeError, "from oarlock.optimizer"),
        (lambda x: cases.strategy(sharding=True), NotImplementedError, "does not support sharding"),
        (lambda x: cases.strategy(amp_configs={"a": 1}), ValueError, "amp_configs has no key 'a'"),
        (lambda x: cases.strategy(lamb_configs={"a": 1}), NotImplementedError, "not support lamb_configs"),
        (lambda x: cases.strategy(fuse_grad_size_in_mb=1), AttributeError, "fuse_grad_size_in_MB"),
        (lambda x: cases.strategy(fuse_grad_size_in_MB=-1), ValueError, "must not be negative"),
        (lambda x: cases.strategy(gradient_scale_configs={}), ValueError, "scale_strategy"),
        (lambda x: distributed.all_reduce(np.ones(2)), TypeError, "fleet.util.all_reduce"),
        (lambda x: distributed.all_reduce(x, "sum"), ValueError, "ReduceOp.SUM"),
        (lambda x: distributed.all_reduce(x, distributed.ReduceOp.AVG), TypeError, "cast it first"),
        (lambda x: distributed.all_reduce(x, group=1), NotImplementedError, "among all ranks"),
        (lambda x: distributed.all_reduce(x, sync_op=False), NotImplementedError, "sync_op=False"),
        (lambda x: distributed.broadcast(x, 1), ValueError, "from 0 to 0"),
        (lambda x: distributed.all_gather((), x), TypeError, "must be a list"),
        (lambda x: fleet.util.all_reduce(x), TypeError, "numbers or an array"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(static.data("x", [2], "int64"))
