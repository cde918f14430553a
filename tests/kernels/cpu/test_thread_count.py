"""How many worker threads there are, and that their number changes no more than rounding."""

import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.cpu.compiler import CPUExecutable
from oarlock.kernels.cpu.runtime import threads
from support.concurrency import in_child, repeating, wait_until

pytestmark = [pytest.mark.usefixtures("thread_setting"), pytest.mark.filterwarnings("ignore:.*fork")]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity and /proc")

V1 = "1 0 0:1 {root} {folder}/cpu rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n"
CPUSET = "2 0 0:2 / {folder}/cpuset rw - cgroup cgroup rw,cpuset\n"
V2 = "3 0 0:3 {root} {folder}/all rw - cgroup2 cgroup2 rw\n"


def v1_files(group, quota):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "mounts", "root", "files", "quota"),
    [
        ("0::/", V2, "/", {"all/cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", V2, "/", {"all/cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b", V2, "/", {"all/a/cpu.max": "3 1", "all/a/b/cpu.max": "max 1", "all/c/cpu.max": "1 1"}, 3),
        ("0::/a/b", V2, "/", {"all/a/cpu.max": "3 1", "all/a/b/cpu.max": "1 2"}, 0.5),
        ("0::/pod/a:b", V2, "/pod", {"all/a:b/cpu.max": "4 1"}, 4),
        ("0::/elsewhere", V2, "/pod", {"all/cpu.max": "5 1"}, 5),
        ("3:cpu,cpuacct:/a\n2:cpuset:/b\n0::/", V1 + CPUSET + V2, "/", v1_files("cpu/a", 600000), 6),
        ("3:cpu,cpuacct:/a/b", V1, "/", v1_files("cpu/a", 200000) | v1_files("cpu/a/b", -1), 2),
        ("3:cpu,cpuacct:/docker/1", V1, "/docker/1", v1_files("cpu", 700000), 7),
        ("2:cpuset:/", CPUSET, "/", v1_files("cpuset", 100000), math.inf),
        ("0::/", V2, "/", {"all/cpu.max": "1 0"}, math.inf),
        ("nonsense", "nonsense - \n" + V2, "/", {"all/cpu.max": "nonsense"}, math.inf),
        ("", "", "/", {}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_the_group_and_those_above(
    tmp_path, monkeypatch, groups, mounts, root, files, quota
):
    folder = tmp_path / "with space"
    mounted = mounts.format(root=root, folder=str(folder).replace(" ", "\\040"))
    for name, text in (files | {"cgroup": groups, "mountinfo": mounted}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert threads.cpu_quota(str(folder)) == quota
    assert threads.usable_cores(str(folder)) == {0.5: 1, 2.5: 2, math.inf: 64}.get(quota, quota)


@pytest.mark.parametrize(("variable", "count"), [("3", 3), ("5,2", 5), ("", 8), ("0", 8), ("many", 8)])
def test_a_call_beats_the_environment_which_beats_the_cores(monkeypatch, variable, count):
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert oarlock.get_num_threads() == count
    threads.share_cores(4)
    assert oarlock.get_num_threads() == (2 if count == 8 else count)
    oarlock.set_num_threads(np.int64(7))
    threads.share_cores(2)
    assert oarlock.get_num_threads() == 7


@pytest.mark.parametrize("count", [0, -1, 1025, 2.0, "2", True, None])
def test_a_bad_count(count):
    with pytest.raises(ValueError if type(count) is int else TypeError, match="number of threads"):
        oarlock.set_num_threads(count)


@pytest.fixture
def run():
    """Work of each kind that is split between threads. It is checked, and its bits are returned."""
    x, program = static.data("x", [None, 301]), static.default_main_program()
    values = np.random.default_rng(0).normal(size=(1003, 301)).astype("float32")
    wide = values.astype("float64")
    fetches = [x.T @ x, oarlock.tanh(x), x.sum(), x.sum(0), x.max(1), x[:, :3].sum(0)]
    expected = [wide.T @ wide, np.tanh(wide), wide.sum(), wide.sum(0), wide.max(1), wide[:, :3].sum(0)]

    def checked():
        results = static.Executor("cpu").run(program, {"x": values}, fetches)
        assert all(np.abs(each - wanted).max() < 2e-3 for each, wanted in zip(results, expected, strict=True))
        return [each.tobytes() for each in results]

    return checked


def test_a_new_count_reaches_a_program_that_has_run_and_each_count_has_its_own_bits(run, monkeypatch):
    split_for, bind = [], CPUExecutable.__init__
    monkeypatch.setattr(CPUExecutable, "__init__", lambda *given: split_for.append(given[-1]) or bind(*given))
    bits = {}
    for count in (1, 3, 8, 3, 1):
        oarlock.set_num_threads(count)
        assert all(bits.setdefault(count, outcome := run()) == outcome for _ in range(5))
    assert split_for == [1, 3, 8]


def test_the_count_can_change_while_other_threads_run(run):
    with repeating(run), repeating(run):
        for count in [1, 5, 2, 9, 3] * 4:
            oarlock.set_num_threads(count)
            run()


def thread_states():
    """Of this process's threads other than the main one: whether it sleeps, and its time on a core."""
    others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
    states = []
    for name in sorted(others):
        with open(f"/proc/self/task/{name}/stat") as file:
            fields = file.read().rpartition(")")[2].split()
        states.append((fields[0] == "S", int(fields[11]) + int(fields[12])))
    return states


@on_linux
def test_workers_start_when_they_are_needed_and_sleep_when_idle(run):
    def observe():
        oarlock.set_num_threads(1)
        run()
        before = len(thread_states())
        oarlock.set_num_threads(4)
        run()
        wait_until(lambda: all(sleeps for sleeps, _ in thread_states()))
        asleep = thread_states()
        time.sleep(0.1)
        return len(asleep) - before, asleep == thread_states()

    assert in_child(observe) == (3, True)


@on_linux
def test_a_child_that_narrows_its_affinity_starts_no_worker(run, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    run()

    def observe():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        run()
        return oarlock.get_num_threads(), thread_states()

    assert in_child(observe) == (1, [])


def test_choosing_a_count_loads_no_compiler():
    code = "import sys, oarlock; oarlock.set_num_threads(2); sys.exit('llvmlite' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.arm(on_each=True)
def test_a_task_sees_what_other_threads_wrote_in_the_launch_before(thread_setting):
    """A transpose reads every thread's rows, and two callers compete for the workers.

    A missing barrier would show only on a processor that reorders memory.
    """
    oarlock.set_num_threads(4)
    x = result = static.data("x", [512, 512])
    for _ in range(4):
        result = result.T + result.max(1)
    executor, program = static.Executor("cpu"), static.default_main_program()

    def check(seed):
        values = expected = np.random.default_rng(seed).integers(100, size=x.shape).astype("float32")
        for _ in range(4):
            expected = expected.T + expected.max(1)
        np.testing.assert_array_equal(executor.run(program, {"x": values}, [result])[0], expected)

    with ThreadPoolExecutor(2) as callers:
        list(callers.map(check, range(20)))
