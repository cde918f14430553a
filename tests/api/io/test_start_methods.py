"""A loader's workers under spawn and forkserver. Each costs an import of Oarlock, so there are few."""

import multiprocessing
import os
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import oarlock
from oarlock import io
from oarlock.io.starting import default_start_method

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
METHODS = multiprocessing.get_all_start_methods()
# Only a failing test waits this long.
PATIENCE = 120
# What a forked worker inherits, and any other does not.
IN_PARENT = []


class Drawn(io.Dataset):
    def __init__(self, counter):
        self.counter, self.rows, self.offset = counter, np.arange(400_000.0).reshape(4, -1), None

    def __getitem__(self, index):
        with self.counter.get_lock():
            self.counter.value += 1
        draws = [random.random(), np.random.rand(), *io.SubsetRandomSampler(range(20))]
        return self.rows[index] + self.offset, np.array(draws), len(IN_PARENT)

    def __len__(self):
        return 4


def set_offset(number):
    io.get_worker_info().dataset.offset = 0.25 * (number + 1)


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"fork"}))
def test_workers_give_the_batches_that_forked_ones_do(method, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "IN_PARENT", [True])

    def two_passes(context):
        oarlock.seed(1)
        np.random.seed(2)
        dataset = Drawn(context.Value("i"))
        loader = io.DataLoader(
            dataset,
            batch_size=None,
            num_workers=2,
            timeout=PATIENCE,
            worker_init_fn=set_offset,
            persistent_workers=True,
            multiprocessing_context=context,
        )
        rows, draws, inherited = zip(*loader, *loader, strict=True)
        assert dataset.counter.value == 8
        assert set(inherited) == {context.get_start_method() == "fork"}
        np.testing.assert_array_equal(rows, np.tile(dataset.rows + np.c_[[0.25, 0.5, 0.25, 0.5]], (2, 1)))
        return np.array(draws)

    draws = two_passes(multiprocessing.get_context(method))
    assert len(np.unique(draws[:, :2])) == 16
    assert len(np.unique(draws[:, 2:], axis=0)) == 8
    if "fork" in METHODS:
        np.testing.assert_array_equal(draws, two_passes(multiprocessing.get_context("fork")))


def test_what_cannot_be_pickled_is_explained():
    loader = io.DataLoader(range(4), num_workers=2, collate_fn=lambda _: 0, multiprocessing_context="spawn")
    with pytest.raises(Exception, match=r"(?s)lambda.*top level of a file"):
        iter(loader)


class Unloadable(list):
    def __reduce__(self):
        return getattr, (0, "only_in_the_parent")


def test_what_a_worker_cannot_unpickle_is_explained():
    loader = io.DataLoader(Unloadable([0]), num_workers=1, timeout=PATIENCE, multiprocessing_context="spawn")
    with pytest.raises(AttributeError, match=r"(?s)only_in_the_parent.*top level of a file"):
        list(loader)


UNGUARDED = """
import multiprocessing, numpy
from oarlock import io
multiprocessing.set_start_method("spawn", force=True)
list(io.DataLoader(numpy.ones((4, 1_000_000)), num_workers=1))
"""


def test_a_script_with_no_main_guard_fails_and_does_not_hang_on_a_large_data_set(tmp_path):
    (script := tmp_path / "unguarded.py").write_text(UNGUARDED)
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1
    assert "worker 0" in (message := ended.stderr.splitlines()[-1])
    assert "if __name__ == '__main__':" in message


@pytest.mark.parametrize(
    ("system", "usual", "chosen", "expected"),
    [
        ("linux", "fork", None, "fork"),
        ("linux", "fork", "forkserver", "forkserver"),
        ("linux", "forkserver", "forkserver", "fork"),
        ("linux", "forkserver", "spawn", "spawn"),
        ("darwin", "spawn", None, "spawn"),
        ("darwin", "spawn", "fork", "fork"),
        ("win32", "spawn", None, "spawn"),
    ],
)
def test_the_default_method(monkeypatch, system, usual, chosen, expected):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(multiprocessing, "get_all_start_methods", lambda: [usual])
        patch.setattr(multiprocessing, "get_start_method", lambda allow_none: chosen)
        found = default_start_method()
    assert found == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not fork by default")
def test_a_trainer_that_was_spawned_forks_its_workers():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(default_start_method).result(PATIENCE) == "fork"


def test_an_unknown_method_is_refused():
    with pytest.raises(
        ValueError, match=r"multiprocessing_context must be one of .*'spawn'.* it is 'thread'"
    ):
        io.DataLoader(range(4), multiprocessing_context="thread")


@pytest.mark.skipif("fork" not in METHODS, reason="there is no fork here")
def test_a_dead_worker_is_reported_while_its_own_child_holds_the_pipe():
    reading, writing = os.pipe()

    def die(_):
        if not os.fork():
            os.close(writing)
            os.read(reading, 1)
        os._exit(3)

    loader = io.DataLoader(
        range(1), num_workers=1, collate_fn=die, timeout=PATIENCE, multiprocessing_context="fork"
    )
    with open(reading), open(writing, "w"), pytest.raises(RuntimeError, match="status 3"):
        list(loader)
