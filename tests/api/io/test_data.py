"""Data sets, samplers, readers, feeders, and loaders that have no workers."""

import itertools
import random
import threading

import numpy as np
import pytest

import oarlock
from oarlock import io, reader, static
from oarlock.io.feeder import DataFeeder

X = np.arange(30, dtype="float32").reshape(10, 3)
LABELS = np.arange(10)


class Rows(io.Dataset):
    def __getitem__(self, index):
        return X[index], int(LABELS[index])

    def __len__(self):
        return len(X)


class Counting(io.IterableDataset):
    def __init__(self, *bounds):
        self.numbers = range(*bounds)

    def __iter__(self):
        return iter(self.numbers)


def listed(batches):
    return [np.array(batch).tolist() for batch in batches]


def inputs():
    return [static.data("x", [None, 3]), static.data("label", [None], "int64")]


@pytest.mark.parametrize("dataset", [Rows(), io.TensorDataset([X, LABELS])])
def test_a_batch_goes_straight_into_a_run(dataset, executor):
    x, label = inputs()
    total, options = x.sum(1) + label.astype("float32"), dict(places=executor.place, batch_size=4)
    feeds = io.DataLoader(dataset, [x, label], return_list=False, **options)
    fields = io.DataLoader(dataset, [x, label], **options)
    for batches in (feeds(), (batch[0] for batch in feeds), ({"x": a, "label": b} for a, b in fields)):
        results = [executor.run(feed=batch, fetch_list=[total])[0] for batch in batches]
        assert [len(each) for each in results] == [4, 4, 2]
        np.testing.assert_array_equal(np.concatenate(results), X.sum(1) + LABELS)
    assert (len(feeds), len(feeds()), next(fields())[0].shape()) == (3, 3, [4, 3])


def test_shuffling_follows_numpys_seed_and_changes_with_each_pass():
    loader = io.DataLoader(range(10), batch_size=3, shuffle=True, drop_last=True)
    np.random.seed(5)
    passes, expected = [listed(loader), listed(loader)], np.random.RandomState(5)
    assert passes == [expected.permutation(10)[:9].reshape(3, 3).tolist() for _ in range(2)]
    assert len(loader) == 3


def test_nested_samples_are_stacked_field_by_field():
    samples = [{"name": f"n{i}", "pair": (np.float32(i), [i, True]), "flag": np.True_} for i in range(2)]
    (batch,) = io.DataLoader(samples, batch_size=2)
    assert batch["name"] == ["n0", "n1"]
    assert (batch["pair"][0].dtype, batch["flag"].dtype) == (np.float32, np.bool_)
    assert listed(batch["pair"][1]) == [[0, 1], [True, True]]


def test_fields_under_the_variables_names_are_fed_by_name():
    samples = [{"label": 7, "other": 0.5, "x": X[1]}]
    ((feed,),) = io.DataLoader(samples, inputs(), return_list=False)
    assert listed([feed["x"], feed["label"]]) == [[[3, 4, 5]], [7]]


def test_a_batch_is_not_changed_when_its_buffer_is_filled_again():
    buffer = np.zeros(2)

    def into_buffer(samples):
        buffer[:] = samples
        return buffer

    assert listed(list(io.DataLoader(range(4), batch_size=2, collate_fn=into_buffer))) == [[0, 1], [2, 3]]


def test_a_collate_function_may_make_lod_tensors():
    words = static.data("words", [None, 1], "int64", lod_level=1)
    loader = io.DataLoader(
        [[1, 2], [3]],
        [words],
        return_list=False,
        batch_size=2,
        collate_fn=lambda rows: [oarlock.create_lod_tensor(rows, [[len(row) for row in rows]])],
    )
    assert next(loader())[0]["words"].lod() == [[0, 2, 3]]


def test_streams_and_unbatched_samples():
    chained = io.ChainDataset([Counting(3), Counting(7, 9)])
    assert listed(list(io.DataLoader(chained, batch_size=2))) == [[0, 1], [2, 7], [8]]
    assert listed(io.DataLoader(chained, batch_size=2, drop_last=True)) == [[0, 1], [2, 7]]
    assert list(io.DataLoader(chained, batch_size=None)) == [0, 1, 2, 7, 8]
    assert listed(io.DataLoader(X, batch_size=None)) == X.tolist()
    assert listed(io.DataLoader("abc", batch_sampler=[[2], [0, 1]])) == [["c"], ["a", "b"]]
    assert list(io.DataLoader([], batch_size=2, shuffle=True)) == []


def test_data_sets_made_of_others():
    joined = io.ConcatDataset(["ab", "", "cde"])
    assert (list(joined), joined[-1], len(joined)) == (list("abcde"), "e", 5)
    assert list(io.Subset(joined, [4, 0])) == ["e", "a"]
    assert list(io.ComposeDataset([[(1, 2), (3, 4)], "ab"])) == [(1, 2, "a"), (3, 4, "b")]


def test_a_split_is_disjoint_and_follows_the_seed():
    def split(seed, lengths):
        oarlock.seed(seed)
        return [list(part) for part in io.random_split(range(11), lengths)]

    parts = split(1, [0.3, 0.3, 0.4])
    assert sorted(itertools.chain(*parts)) == list(range(11))
    assert parts == split(1, [4, 3, 4]) != split(2, [4, 3, 4])


def test_samplers():
    np.random.seed(0)
    counts = np.bincount(list(io.WeightedRandomSampler([1, 0, 3], 4000)))
    np.testing.assert_allclose(counts / 4000, [0.25, 0, 0.75], atol=0.03)
    assert sorted(io.WeightedRandomSampler([1, 0, 3], 2, replacement=False)) == [0, 2]
    assert sorted(io.SubsetRandomSampler([9, 4, 6])) == [4, 6, 9]
    assert len(list(io.RandomSampler("ab", replacement=True, num_samples=7))) == 7
    assert list(io.RandomSampler("abc", generator=itertools.count(5))) == [5, 6, 7]
    assert list(io.BatchSampler(sampler=io.SequenceSampler("abc"), batch_size=2)) == [[0, 1], [2]]


def test_distributed_shares_are_equal_and_cover_the_data_set():
    def shares(size, epoch=0, **options):
        samplers = [io.DistributedBatchSampler(range(size), 2, 3, rank, **options) for rank in range(3)]
        for sampler in samplers:
            sampler.set_epoch(epoch)
        assert {len(each) for each in samplers} == {len(list(samplers[0]))}
        samplers[0].set_epoch(epoch)
        return [list(sampler) for sampler in samplers]

    assert shares(8) == [[[0, 1], [6]], [[2, 3], [7]], [[4, 5], [0]]]
    assert shares(8, drop_last=True) == [[[0, 1]], [[2, 3]], [[4, 5]]]
    assert shares(1) == [[[0]]] * 3
    assert sorted(np.ravel(shares(12, 4, shuffle=True))) == list(range(12))
    assert shares(12, 4, shuffle=True) != shares(12, 5, shuffle=True)
    assert list(io.DistributedBatchSampler(range(3), 2)) == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: io.DataLoader(lambda: X), TypeError, "from_generator"),
        (lambda: io.DataLoader(X, return_list=False), ValueError, "needs a feed_list"),
        (lambda: io.DataLoader(X, places=static.cpu_places(2)), NotImplementedError, "places has 2"),
        (lambda: io.DataLoader(X, batch_size=0), ValueError, "batch_size must be at least 1"),
        (lambda: io.DataLoader(X, timeout=-1), ValueError, "timeout"),
        (lambda: io.DataLoader(X, batch_sampler=[[0]], shuffle=True), ValueError, "with a batch_sampler"),
        (lambda: io.DataLoader(Counting(3), shuffle=True), ValueError, "decides its order"),
        (lambda: len(io.DataLoader(Counting(3))), TypeError, "no length"),
        (lambda: list(io.DataLoader(X, inputs(), return_list=False)), ValueError, "1 arrays, but feed_list"),
        (lambda: list(io.DataLoader([X[0], X], batch_size=2)), ValueError, "several shapes"),
        (lambda: list(io.DataLoader([(1, 2), (3,)], batch_size=2)), ValueError, "number of fields"),
        (lambda: list(io.DataLoader([None])), TypeError, "not NoneType"),
        (lambda: io.TensorDataset([X, LABELS[:3]]), ValueError, "equally many rows"),
        (lambda: io.TensorDataset([oarlock.to_tensor(X)]), TypeError, "NumPy arrays"),
        (lambda: io.ComposeDataset(["ab", "c"]), ValueError, "one length"),
        (lambda: io.ConcatDataset([Counting(3)]), TypeError, "can be indexed"),
        (lambda: io.random_split(X, [4, 4]), ValueError, "10 samples"),
        (lambda: io.random_split(X, [11, -1]), ValueError, "at least 0"),
        (lambda: io.RandomSampler(X, num_samples=11), ValueError, "without replacement"),
        (lambda: io.WeightedRandomSampler([1, np.nan], 1), ValueError, "finite"),
        (lambda: io.DistributedBatchSampler(X, 1, 2, 2), ValueError, "rank must be below"),
        (lambda: oarlock.batch(iter(X), 2), TypeError, "without calling it"),
        (lambda: io.DataLoader.from_generator(inputs(), 4, iterable=False), NotImplementedError, "for data"),
        (lambda: iter(io.DataLoader.from_generator(inputs(), 4)), RuntimeError, "no reader"),
        (lambda: DataFeeder(inputs(), "cpu").feed([(X[0],)]), ValueError, "1 fields"),
        (lambda: DataFeeder(inputs(), "cpu").feed([(X[0], 0.5)]), ValueError, "change its values"),
        (lambda: DataFeeder(inputs(), "cpu").feed([(X[0, :2], 0)]), ValueError, r"shape \[1, 2\]"),
    ],
)
def test_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_readers():
    def numbers():
        return range(5)

    assert list(oarlock.batch(numbers, 2)()) == [[0, 1], [2, 3], [4]]
    assert list(oarlock.batch(numbers, 2, drop_last=True)()) == [[0, 1], [2, 3]]
    assert list(reader.firstn(reader.chain(numbers, numbers), 7)()) == [0, 1, 2, 3, 4, 0, 1]
    assert list(reader.map_readers(pow, numbers, numbers)()) == [1, 1, 4, 27, 256]
    assert list(reader.xmap_readers(str, numbers, 3, 2)()) == list("01234")
    once = iter("ab")
    cached = reader.cache(lambda: once)
    assert list(cached()) == list(cached()) == ["a", "b"]
    pairs = reader.compose(cached, lambda: [(1, None), (2, None), (3, None)], check_alignment=False)
    assert list(pairs()) == [("a", 1, None), ("b", 2, None)]
    with pytest.raises(reader.ComposeNotAligned, match="reader 1 has fewer"):
        list(reader.compose(numbers, cached)())
    random.seed(1)
    shuffled = list(reader.shuffle(lambda: range(20), 8)())
    assert shuffled != sorted(shuffled) == [n for at in (0, 8, 16) for n in sorted(shuffled[at : at + 8])]


def test_a_buffered_reader_reads_ahead_and_passes_its_error_on():
    is_ahead = threading.Event()

    def failing():
        yield from (0, 1)
        is_ahead.set()
        raise KeyError("third")

    samples = reader.buffered(failing, 3)()
    assert next(samples) == 0
    assert is_ahead.wait(30)
    assert next(samples) == 1
    with pytest.raises(KeyError, match="third"):
        next(samples)
    assert list(reader.buffered(lambda: [None, 1], 1)()) == [None, 1]


def test_a_feeder_casts_reshapes_and_takes_sequences():
    image = static.data("image", [None, 1, 2, 2])
    static.data("label", [None, 1], "int64")
    words = static.data("words", [None, 1], "int64", lod_level=1)
    pages = static.data("pages", [None, 2], "float32", lod_level=2)
    feed = DataFeeder([image, "label", words, pages], oarlock.CPUPlace()).feed(
        [(np.arange(4.0), 3, [5, 6], [[[1, 2]], [[3, 4], [5, 6]]]), ([4, 5, 6, 7], 1.0, [], [[]])]
    )
    results = static.Executor().run(feed=feed, fetch_list=list(feed), return_numpy=False)
    np.testing.assert_array_equal(results[0], np.arange(8, dtype="float32").reshape(2, 1, 2, 2), strict=True)
    assert listed(results[1:]) == [[[3], [1]], [[5], [6]], [[1, 2], [3, 4], [5, 6]]]
    assert [each.recursive_sequence_lengths() for each in results] == [[], [], [[2, 0]], [[2, 1], [1, 2, 0]]]


def test_the_three_kinds_of_generator_give_the_same_feeds():
    def samples():
        return zip(X.tolist(), LABELS, strict=True)

    def batches():
        return ((X[at : at + 4], LABELS[at : at + 4].tolist()) for at in (0, 4, 8))

    x, label = inputs()
    loader, place, total = (
        io.DataLoader.from_generator([x, label], 8),
        oarlock.CPUPlace(),
        x.sum() + label.sum(),
    )
    for set_source in (
        lambda: loader.set_sample_generator(samples, 4, drop_last=False, places=place),
        lambda: loader.set_sample_list_generator(oarlock.batch(samples, 4), [place]),
        lambda: loader.set_batch_generator(batches, place),
    ):
        sums = [static.Executor().run(feed=data, fetch_list=[total])[0] for data in set_source()()]
        assert sums == [72, 232, 176]
    as_lists = io.DataLoader.from_generator([x, label], 8, return_list=True).set_sample_generator(samples, 4)
    assert [np.array(fields[1]).tolist() for (fields,) in as_lists] == [[0, 1, 2, 3], [4, 5, 6, 7]]
