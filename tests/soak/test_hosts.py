"""Ranks on two hosts, which are network namespaces of this machine, under MPICH and under Open MPI."""

import numpy as np
import pytest

from support.ranks import across_hosts, healthy, healthy_checks
from support.ranks.across_hosts import FIRST_SCALE, MERGED_STEPS, OVERFLOWING_STEP, UPDATES
from support.ranks.hosts import mpich, open_mpi, two_hosts
from support.ranks.launching import findings

pytestmark = pytest.mark.parametrize("library", [mpich, open_mpi])


@pytest.fixture
def hosts():
    with two_hosts() as made:
        yield made


@pytest.mark.parametrize("device", across_hosts.OVERFLOWING_TARGETS)
def test_scaling_and_merging_give_the_weights_of_one_process(hosts, library, device, tmp_path, report):
    job = hosts.launch(library, (1, 1), "-m", across_hosts.__name__, "train", device, tmp_path)
    assert job.returncode == 0, job.stdout
    found, alone = findings(tmp_path, 2), across_hosts.mixed_and_merged(device)
    (vendor, version), _ = found["library"]
    assert (vendor, found["host"]) == ({mpich: "MPICH", open_mpi: "Open MPI"}[library], ["host-a", "host-b"])

    # Only the second host overflows, but both skip that update and halve their scale.
    assert found["overflows"] == [[], [OVERFLOWING_STEP]]
    skipped = OVERFLOWING_STEP // MERGED_STEPS
    scales = [FIRST_SCALE] * skipped + [FIRST_SCALE / 2] * (UPDATES - skipped)
    assert [*found["scales"], alone["scales"]] == [scales] * 3
    weights = found["weights"][0]
    np.testing.assert_equal(weights, found["weights"][1])
    np.testing.assert_equal(weights[0], alone["weights"][0])
    np.testing.assert_equal(weights[skipped + 1], weights[skipped])
    errors = []
    for name, expected in alone["weights"][-1].items():
        change = np.linalg.norm(expected - weights[0][name])
        errors.append(np.linalg.norm(weights[-1][name] - expected) / change)
    assert np.max(errors) < 1e-3

    # Whatever the algorithm, each of two ranks sends as much as its gradients hold, but only to update.
    # Rank 0 also sends the first weights.
    size, sent = sum(each.nbytes for each in weights[0].values()), hosts.bytes_sent()
    for count, least in zip(sent, [(UPDATES + 1) * size, UPDATES * size], strict=True):
        assert least <= count < 1.25 * least
    report(
        f"{vendor} {'.'.join(map(str, version))}, {device}: the hosts sent {sent[0] / size:.2f} and "
        f"{sent[1] / size:.2f} times the weights' {size / 1e6:.1f} MB; updates differ by {max(errors):.4%}"
    )


def test_every_collective_and_optimizer(hosts, library, tmp_path):
    job = hosts.launch(library, (2, 1), "-m", healthy.__name__, tmp_path)
    assert job.returncode == 0, job.stdout
    healthy_checks.check_all(tmp_path, 2, 1)


FAULTS = {
    "sleeps": f"rank 2: not there yet; the script is at {across_hosts.__file__}:",
    "stops": "rank 2: no answer",
    "loses its link": "rank 2: no answer",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_stuck_rank_is_named_and_no_process_is_left(hosts, library, fault):
    job = hosts.launch(library, (2, 1), "-m", across_hosts.__name__, "fail", fault)
    assert job.returncode != 0 and "took every step" not in job.stdout, job.stdout
    assert "TimeoutError" in job.stdout and f"for rank 2:\n  {FAULTS[fault]}" in job.stdout, job.stdout


def test_a_rank_that_never_starts_ends_the_job(hosts, library):
    job = hosts.launch(library, (1, 1), "-m", across_hosts.__name__, "fail", "never starts")
    assert job.returncode != 0, job.stdout
    assert "Timeout (0:00:30)" in job.stdout and "_wait_for_all_ranks_to_start" in job.stdout, job.stdout
