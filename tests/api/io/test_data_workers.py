"""A loader's worker processes: their order, seeds and errors, and that none is left behind."""

import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from oarlock import io, static

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
# Only a failing test waits this long.
PATIENCE = 60


class Computed(io.Dataset):
    def __init__(self, function, size=8):
        self.function, self.size = function, size

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.size


class Sharded(io.IterableDataset):
    def __iter__(self):
        return iter([[0, 1, 2], [10, 11, 12, 13, 14, 15, 16]][io.get_worker_info().id])


def listed(batches):
    return [np.array(batch).tolist() for batch in batches]


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    assert not multiprocessing.active_children()


def test_workers_prefetch_and_keep_the_order():
    last_is_made = multiprocessing.Event()

    def sample(index):
        # Worker 0 makes nothing until worker 1 has made both of its batches.
        if index == 3:
            last_is_made.set()
        assert index % 2 or last_is_made.wait(PATIENCE)
        return index

    batches = iter(io.DataLoader(Computed(sample, 4), num_workers=2))
    assert last_is_made.wait(PATIENCE)
    assert listed(batches) == [[0], [1], [2], [3]]


def test_large_batches_feed_runs_that_go_on_meanwhile():
    x = static.data("x", [None, 100_000])
    largest, executor = x.max(1), static.Executor()
    rows = Computed(lambda index: np.full(100_000, index, "float32"))
    loader = io.DataLoader(rows, [x], return_list=False, batch_size=3, num_workers=2)
    for _ in range(2):
        results = [executor.run(feed=batch, fetch_list=[largest])[0] for batch in loader]
        assert listed(results) == [[0, 1, 2], [3, 4, 5], [6, 7]]


def test_seeds_differ_by_worker_and_pass_and_can_be_repeated():
    loader = io.DataLoader(
        Computed(lambda _: np.array([random.random(), np.random.rand()]), 4), num_workers=2
    )

    def two_passes():
        np.random.seed(3)
        return listed(loader) + listed(loader)

    drawn = two_passes()
    assert drawn == two_passes()
    assert len(np.unique(drawn)) == 16


def test_each_worker_is_set_up_once_and_knows_who_it_is():
    calls = []

    def sample(_):
        info = io.get_worker_info()
        return np.array([info.id, info.num_workers, len(info.dataset), *calls])

    loader = io.DataLoader(Computed(sample, 3), num_workers=2, worker_init_fn=lambda n: calls.append(n + 10))
    assert listed(loader) == [[[0, 2, 3, 10]], [[1, 2, 3, 11]], [[0, 2, 3, 10]]]
    assert io.get_worker_info() is None


@pytest.mark.parametrize("persistent", [False, True])
def test_streams_of_unequal_length_start_again_in_each_pass(persistent):
    loader = io.DataLoader(Sharded(), batch_size=2, num_workers=2, persistent_workers=persistent)
    next(loader())
    assert listed(loader) == listed(loader) == [[0, 1], [10, 11], [2], [12, 13], [14, 15], [16]]


def test_persistent_workers_outlive_a_break_but_not_their_loader():
    loader = io.DataLoader(
        Computed(lambda index: np.array([index, os.getpid()])), num_workers=2, persistent_workers=True
    )
    first = listed(loader)
    for _ in loader:
        break
    assert listed(loader) == first
    assert {batch[0][1] for batch in first} == {each.pid for each in multiprocessing.active_children()}
    for one, other in zip(loader, loader, strict=True):
        assert np.array(one)[0, 0] == np.array(other)[0, 0]
    del loader
    assert not multiprocessing.active_children()


def test_a_break_or_an_error_in_the_loop_ends_the_workers():
    loader = io.DataLoader(range(100), num_workers=2)
    for _ in loader:
        assert len(multiprocessing.active_children()) == 2
        break
    assert not multiprocessing.active_children()
    with pytest.raises(ZeroDivisionError):
        for _ in loader:
            divmod(1, 0)
    assert not multiprocessing.active_children()


class TwoPartError(Exception):
    """Pickling it fails only when it is read back."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("raised", "kind", "message"),
    [
        (KeyError("no such row"), KeyError, "no such row"),
        (TwoPartError(1, 2), RuntimeError, "TwoPartError: 1 and 2"),
        (SystemExit(3), RuntimeError, "SystemExit"),
    ],
)
def test_an_error_comes_in_its_turn_with_the_workers_traceback(raised, kind, message):
    def faulty_sample(index):
        if index == 3:
            raise raised
        return index

    batches = iter(io.DataLoader(Computed(faulty_sample), num_workers=2, persistent_workers=True))
    assert listed(next(batches) for _ in range(3)) == [[0], [1], [2]]
    with pytest.raises(kind, match=message) as caught:
        next(batches)
    assert "worker 1" in caught.value.__notes__[0]
    assert "in faulty_sample" in caught.value.__notes__[0]
    assert not multiprocessing.active_children()


def test_a_failed_set_up_and_a_batch_that_cannot_be_sent_are_reported():
    with pytest.raises(ZeroDivisionError):
        list(io.DataLoader(range(4), num_workers=1, worker_init_fn=lambda number: 1 / number))
    with pytest.raises(TypeError, match="pickle"):
        list(io.DataLoader(range(4), num_workers=1, collate_fn=lambda _: threading.Lock()))


@pytest.mark.parametrize(
    ("end", "message"),
    [(lambda: signal.raise_signal(signal.SIGKILL), "signal 9.*memory"), (lambda: os._exit(4), "status 4")],
)
def test_a_dead_worker_is_reported(end, message):
    with pytest.raises(RuntimeError, match=f"worker 1 .*{message}"):
        list(io.DataLoader(Computed(lambda index: end() if index == 5 else index), num_workers=2))


def test_a_worker_that_dies_while_it_sends_is_reported(monkeypatch):
    def send_half(pipe, message):
        pipe.write(pickle.dumps(message, 5)[:4000])
        pipe.flush()
        os._exit(5)

    def set_up(_):
        monkeypatch.setattr("oarlock.io.workers._send", send_half)

    with pytest.raises(RuntimeError, match=r"worker 0 .*status 5"):
        list(io.DataLoader(np.ones((2, 1000)), num_workers=1, worker_init_fn=set_up))


def test_a_stuck_worker_times_out_and_is_ended():
    with pytest.raises(TimeoutError, match="worker 0 made no batch"):
        list(io.DataLoader(Computed(lambda _: threading.Event().wait()), num_workers=1, timeout=0.05))


STUCK_SCRIPT = """
import os, sys, threading
from oarlock import io

class Stuck(io.IterableDataset):
    def __iter__(self):
        os.write(1, b"stuck\\n")
        threading.Event().wait()

batches = iter(io.DataLoader(Stuck(), num_workers=2))
sys.stdin.readline()
"""


@pytest.mark.parametrize("ending", ["exit", "ctrl-c", "kill"])
def test_stuck_workers_end_with_their_script(ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    source = (
        STUCK_SCRIPT.replace("sys.stdin.readline()", "next(batches)") if ending == "ctrl-c" else STUCK_SCRIPT
    )
    # A shell's background job starts with Ctrl-C ignored.
    source = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + source
    with subprocess.Popen([sys.executable, "-c", source], **pipes, text=True, process_group=0) as script:
        assert [script.stdout.readline() for _ in range(2)] == ["stuck\n"] * 2
        if ending == "ctrl-c":
            os.killpg(script.pid, signal.SIGINT)
        elif ending == "kill":
            script.kill()
        # The workers hold the pipes too, so this returns only once they are gone.
        _, errors = script.communicate(timeout=PATIENCE)
    assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == (ending == "ctrl-c")
    assert (script.returncode == 0) == (ending == "exit")
