"""Data-parallel training on real MPI ranks. tests/support/ranks/ has what they run."""

import inspect
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import oarlock
from oarlock import distributed, static
from oarlock.distributed import fleet
from oarlock.kernels.collectives.launcher import read_launch
from oarlock.kernels.collectives.watchdog import timeout_seconds
from support import ROOT
from support.ranks import cases, faults, healthy, healthy_checks
from support.ranks.launching import environment, findings, launch


def test_a_healthy_job(tmp_path):
    """One test for each launch, since the workers of a parallel run would each repeat a shared one."""
    job = launch(3, "-m", healthy.__name__, tmp_path)
    assert job.returncode == 0, job.stdout
    healthy_checks.check_all(tmp_path, 3)


def test_mismatches_and_timeouts_raise_on_every_rank_and_then_the_job_ends(tmp_path):
    job = launch(3, "-m", faults.__name__, tmp_path)
    assert (tmp_path / "rank-0").exists(), job.stdout
    found = findings(tmp_path, 3)
    assert all(len(set(errors)) == 1 for errors in found.values()), found
    source, first = inspect.getsourcelines(faults.stay_away)
    absent = f"not there yet; the script is at {faults.__file__}:{first + len(source) - 1}\n"
    in_a_step = [
        "TimeoutError: rank 0 has waited 0.05 s in all_reduce_start",
        f"for rank 1:\n  rank 1: {absent}",
    ]
    two_absent = f"for ranks 1 and 2:\n  ranks 1 and 2: {absent}"
    expected = {
        "another shape": ["rank 0: fc_0.w_0 (float32[16, 2])", "rank 1: fc_0.w_0 (float32[16, 3])"],
        "other buckets": [
            "rank 0: all_reduce_start of bucket 1 of 1",
            "rank 1: all_reduce_start of bucket 1 of 2",
        ],
        "out of turn": ["the ranks disagree on what comes next", "rank 1: barrier"],
        "step": in_a_step,
        "sparse step": in_a_step,
        "merged step": in_a_step,
        "own op": [f"in all_gather of x on cpu for rank 2:\n  rank 2: {absent}"],
        "startup": ["in broadcast from rank 0", two_absent],
        "barrier": [f"in barrier {two_absent}", "raise PADDLE_PG_TIMEOUT"],
        "objects": ["in all_gather of objects", two_absent],
        "array": ["in all_reduce (sum) of an array", two_absent],
        "transfer": ["TimeoutError", "Every rank has reached it"],
    }
    for name, phrases in expected.items():
        assert all(each in found[name][0] for each in phrases), found[name][0]

    assert job.returncode != 0 and "for rank 2:\n  rank 2: no answer" in job.stdout, job.stdout
    np.testing.assert_equal(*(static.load_program_state(tmp_path / f"saved-by-{rank}") for rank in (0, 1)))


FAULTS = {
    "before joining": ["FileNotFoundError: this rank has no data", "rank 1 has exited"],
    "stuck before joining": ["Timeout (0:00:00.200000)", "_wait_for_all_ranks_to_start"],
    "bad index": ["IndexError", "99", "Rank 1 of 2 ends the job"],
    "fewer steps": ["rank 1 has exited while rank 0 waits for it in all_reduce_start", "it took fewer steps"],
    "SIGINT": ["KeyboardInterrupt", "Rank 1 of 2 ends the job"],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_rank_ends_the_job_with_its_error(fault):
    job = launch(2, "-m", "oarlock", "script", ROOT / "tests/support/ranks/failing.py", fault)
    assert job.returncode != 0 and "took every step" not in job.stdout, job.stdout
    assert all(words in job.stdout for words in FAULTS[fault]), job.stdout


LOAD_DIGITS = """
import types, numpy
def load_digits():
    return types.SimpleNamespace(**numpy.load(__file__ + ".npz"))
"""


def test_the_sample_resumes_a_killed_job_with_the_same_bits(tmp_path, monkeypatch):
    # Importing scikit-learn would be half of each rank's work, so they get its digits from a stub.
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    (stub := tmp_path / "sklearn").mkdir()
    (stub / "__init__.py").touch()
    (stub / "datasets.py").write_text(LOAD_DIGITS)
    np.savez(stub / "datasets.py.npz", data=digits.data, target=digits.target)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    killed = launch(2, "-m", "support.ranks.killed", tmp_path)
    # The launcher interrupts the other rank, which must not be deaf to that while it waits.
    assert killed.returncode != 0 and "Rank 0 of 2 ends the job" in killed.stdout, killed.stdout
    sample = ROOT / "samples/train_data_parallel.py"
    resumed = launch(2, sample, "--epochs", 4, "--checkpoint", tmp_path / "broken")
    assert resumed.returncode == 0 and "Resuming after epoch 2" in resumed.stdout, resumed.stdout
    assert float(resumed.stdout.rpartition(": ")[2].strip("%\n")) > 90
    np.testing.assert_equal(*(static.load_program_state(tmp_path / name) for name in ("broken", "unbroken")))


WITHOUT_MPI = """
import os, sys
sys.modules["mpi4py"] = None
import oarlock
assert "oarlock.distributed" not in sys.modules and "oarlock.kernels.collectives" not in sys.modules
from oarlock.kernels.collectives.launcher import launch
from support.ranks import cases, faults
cases.trained("updates_in_a_branch")

os.environ.update(OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2")
launch.cache_clear()
print(faults.error_of(oarlock.distributed.init_parallel_env))
del sys.modules["mpi4py"]
print(faults.error_of(oarlock.distributed.init_parallel_env))
"""


def test_one_rank_needs_no_mpi4py_but_several_need_it_and_their_own_launcher():
    pytest.importorskip("mpi4py")
    job = subprocess.run(
        [sys.executable, "-c", WITHOUT_MPI],
        env=environment(UCX_TLS="self,sm"),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert job.returncode == 0, job.stderr
    assert "they need mpi4py to train together" in job.stdout
    assert "has started 2 ranks, but MPI sees 1" in job.stdout


def test_the_timeout_is_paddles_variable(monkeypatch):
    monkeypatch.delenv("PADDLE_PG_TIMEOUT", raising=False)
    assert distributed.ParallelEnv().pg_timeout == 0
    for text, seconds in (("2500", 2.5), ("0", math.inf)):
        monkeypatch.setenv("PADDLE_PG_TIMEOUT", text)
        assert (distributed.ParallelEnv().pg_timeout, timeout_seconds()) == (int(text), seconds)
    for text in ("", "-1", "1.5", "10s"):
        monkeypatch.setenv("PADDLE_PG_TIMEOUT", text)
        with pytest.raises(ValueError, match="PADDLE_PG_TIMEOUT must be a whole number of milliseconds"):
            timeout_seconds()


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
