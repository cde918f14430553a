"""For the same seeds, loaders, samplers and readers give what Paddle's give."""

import gc
import random

import numpy as np
import pytest

import oarlock
from oarlock.io.feeder import DataFeeder
from support.parity import paddle

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def plain(value):
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [plain(member) for member in value]
    return (np.array(value).tolist(), np.array(value).dtype.name)


def assert_same(script):
    gc.collect()  # Paddle's forked loader workers crash if they finalize an earlier test's executor.
    results = []
    for framework in (paddle, oarlock):
        random.seed(7)
        np.random.seed(7)
        with framework.static.program_guard(framework.static.Program(), framework.static.Program()):
            results.append(plain(script(framework)))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "options",
    [
        dict(return_list=False),
        dict(drop_last=True),
        dict(num_workers=2, return_list=False, use_shared_memory=False),
    ],
)
def test_a_shuffling_loader(options):
    def script(p):
        class Noisy(p.io.Dataset):
            def __getitem__(self, index):
                return np.float32([random.random(), np.random.rand()]), index

            def __len__(self):
                return 11

        feeds = [p.static.data("x", [None, 2]), p.static.data("label", [None], "int64")]
        loader = p.io.DataLoader(Noisy(), feeds, p.CPUPlace(), batch_size=3, shuffle=True, **options)
        return [len(loader), *(plain(batch) for _ in range(2) for batch in loader())]

    assert_same(script)


def test_samplers():
    def script(p):
        samplers = [
            p.io.RandomSampler(range(9), num_samples=4),
            p.io.RandomSampler(range(9), True, 12),
            p.io.WeightedRandomSampler(np.array([1.0, 0, 2, 5]), 9),
            p.io.WeightedRandomSampler(np.array([1.0, 3, 2, 5]), 3, False),
            *(
                p.io.DistributedBatchSampler(range(size), 3, count, rank, shuffle, drop_last)
                for size in (1, 12, 17)
                for count, rank in ((1, 0), (4, 0), (4, 3))
                for shuffle in (False, True)
                for drop_last in (False, True)
            ),
        ]
        return [(len(sampler), list(sampler), list(sampler)) for sampler in samplers]

    assert_same(script)


def test_readers_and_the_feeder():
    def script(p):
        feeds = [p.static.data("image", [None, 2, 2]), p.static.data("label", [None, 1], "int64")]
        feeder = (paddle.base.DataFeeder if p is paddle else DataFeeder)(feeds, p.CPUPlace())
        samples = p.reader.shuffle(lambda: ((np.arange(4.0) + n, n) for n in range(11)), 4)
        return [feeder.feed(batch) for batch in p.batch(samples, 3)()]

    assert_same(script)
