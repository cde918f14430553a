"""Processes draw numbers of their own, which a seed repeats: forks, pools and a loader's workers."""

import multiprocessing
import os
import pickle
import random

import numpy as np
import pytest

import oarlock
from oarlock import io, static
from oarlock.kernels.collectives import launcher, membership
from oarlock.kernels.generator import GENERATOR
from support.concurrency import PATIENCE, in_child

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


@pytest.fixture
def unseeded(monkeypatch):
    oarlock.seed(0)
    monkeypatch.setattr(GENERATOR, "seed", None)


@pytest.fixture
def draw(place):
    """Runs one program in one scope. It has run before, often enough to take the fast path.

    Forks are slow, so the simulated place stands for reference mode too.
    """
    executor = static.Executor(place, "reference" if place.backend == "simulated" else "compiled")
    noise, scope = [oarlock.rand([1], "float64")], static.global_scope()

    def run():
        return executor.run(fetch_list=noise, scope=scope)[0].item()

    for _ in range(5):
        run()
    return run


def draw_in_a_new_scope(_=None):
    with static.program_guard(static.Program()), static.scope_guard(static.Scope()):
        return static.Executor("cpu", "reference").run(fetch_list=[oarlock.rand([], "float64")])[0].item()


def seed_all(seed):
    oarlock.seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def are_distinct(values):
    return len(set(values)) == len(values)


def test_forks_of_an_unseeded_process_differ(unseeded, draw):
    for source in (draw, draw_in_a_new_scope):
        assert are_distinct([in_child(source), in_child(source), source()])


def test_forks_of_a_seeded_process_differ_repeatably(draw):
    def family():
        return [draw(), draw(), draw_in_a_new_scope()]

    def drawn(seed):
        oarlock.seed(seed)
        first = [draw() for _ in range(4)]
        return [*first, *in_child(family), *in_child(family), *family()]

    assert drawn(1) == drawn(1)
    assert are_distinct(drawn(1) + drawn(2))


def test_grandchildren_differ_from_all_their_relatives(draw):
    def child():
        return [draw(), in_child(draw), in_child(draw)]

    oarlock.seed(1)
    assert are_distinct([*in_child(child), *in_child(child), draw()])


def test_a_fork_takes_nothing_from_the_parent(draw):
    def drawn(between):
        seed_all(3)
        first = draw()
        between()
        return first, draw(), draw_in_a_new_scope(), list(io.RandomSampler(range(20)))

    assert drawn(lambda: in_child(draw)) == drawn(lambda: None)


def test_a_child_that_seeds_gets_that_seeds_numbers(draw):
    def drawn():
        seed_all(4)
        return draw(), draw_in_a_new_scope(), list(io.RandomSampler(range(20))), in_child(draw)

    assert in_child(drawn) == in_child(drawn) == drawn()


def test_a_child_resumes_a_checkpoint_with_the_same_numbers(draw, tmp_path):
    program, path = static.default_main_program(), str(tmp_path / "run")
    static.save(program, path)

    def resumed():
        static.load(program, path)
        return [draw(), draw()]

    assert in_child(resumed) == [draw(), draw()]


ORDERS = {
    "random_split": lambda: io.random_split(range(40), [20, 20])[0].indices,
    "subset": lambda: io.SubsetRandomSampler(range(40)),
    "random": lambda: io.RandomSampler(range(40)),
    "weighted": lambda: io.WeightedRandomSampler(np.ones(40), 40),
    "loader": lambda: (np.array(each).item() for each in io.DataLoader(range(40), shuffle=True)),
    "reader": lambda: oarlock.reader.shuffle(lambda: range(40), 40)(),
}


@pytest.mark.parametrize("name", ORDERS)
def test_forks_shuffle_in_their_own_ways(name):
    def order():
        np.random.rand(1000), random.getrandbits(100_000)
        return tuple(ORDERS[name]())

    def orders():
        seed_all(5)
        return [in_child(order), in_child(order), in_child(lambda: in_child(order)), order()]

    assert are_distinct(found := orders())
    assert found == orders()


@pytest.mark.parametrize(
    ("name", "get", "put", "seed"),
    [
        ("random", np.random.get_state, np.random.set_state, np.random.seed),
        ("reader", random.getstate, random.setstate, random.seed),
    ],
)
def test_a_child_that_sets_a_state_gets_that_states_shuffle(name, get, put, seed):
    def order(state):
        put(state)
        return tuple(ORDERS[name]())

    def with_its_own_state():
        state = get()
        first = tuple(ORDERS[name]())
        seed(0)
        assert order(state) == first
        return first

    seed_all(12)
    state = get()
    assert in_child(lambda: order(state)) == in_child(lambda: (seed(12), order(get()))[1]) == order(state)
    assert in_child(with_its_own_state) != in_child(with_its_own_state)


def test_numpys_generator_can_be_copied_in_a_child():
    def drawn():
        copied = pickle.loads(pickle.dumps(np.random.get_bit_generator()))
        return type(copied) is np.random.MT19937, np.random.RandomState(copied).rand(), np.random.rand()

    np.random.seed(13)
    assert in_child(drawn) == drawn()


def test_a_fork_leaves_numpys_own_numbers_alone():
    def drawn():
        return np.random.normal(size=3).tolist()

    np.random.seed(6)
    drawn()
    assert in_child(drawn) == drawn()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pools_processes_differ(method):
    def drawn():
        oarlock.seed(7)
        with multiprocessing.get_context(method).Pool(1, maxtasksperchild=1) as pool:
            return pool.map_async(draw_in_a_new_scope, range(2), 1).get(PATIENCE)

    assert are_distinct([*(found := drawn()), draw_in_a_new_scope()])
    assert method == "spawn" or found == drawn()


class Drawn(io.Dataset):
    def __init__(self, *sources):
        self.sources = sources

    def __getitem__(self, index):
        return np.array([source() for source in self.sources])

    def __len__(self):
        return 4


def two_passes(loader):
    return [value for _ in range(2) for batch in loader for value in np.array(batch).ravel().tolist()]


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_draw_their_own_numbers_which_oarlocks_seed_repeats(draw, persistent):
    loader = io.DataLoader(Drawn(draw, draw_in_a_new_scope), num_workers=2, persistent_workers=persistent)

    def drawn(seed):
        oarlock.seed(seed)
        return [*two_passes(loader), draw()]

    assert are_distinct((first := drawn(8)) + drawn(9))
    assert first == drawn(8)


def test_without_oarlocks_seed_workers_follow_numpys(unseeded):
    loader = io.DataLoader(Drawn(draw_in_a_new_scope, random.random, np.random.rand), num_workers=2)

    def drawn():
        np.random.seed(10)
        return two_passes(loader)

    assert are_distinct(first := drawn())
    assert first == drawn()


@pytest.mark.parametrize("persistent", [False, True])
def test_the_workers_of_a_pass_share_a_seed_that_is_new_for_each_pass(persistent):
    dataset = Drawn(lambda: io.get_worker_info().seed)
    seeds = two_passes(io.DataLoader(dataset, num_workers=2, persistent_workers=persistent))
    assert seeds == [seeds[0]] * 4 + [seeds[-1]] * 4
    assert seeds[0] != seeds[-1]


def test_the_workers_of_ranks_with_one_seed_differ(monkeypatch):
    loader = io.DataLoader(Drawn(draw_in_a_new_scope, random.random, np.random.rand), num_workers=2)

    def drawn(rank):
        monkeypatch.setattr(membership, "launch", lambda: launcher.Launch(rank, 2, rank))
        seed_all(11)
        return two_passes(loader)

    assert are_distinct(drawn(0) + drawn(1))
