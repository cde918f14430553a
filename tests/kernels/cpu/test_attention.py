"""The CPU's attention kernel: blocks of keys, bands of queries, masks, strides and memory."""

import itertools
import tracemalloc

import numpy as np
import pytest

import oarlock
from oarlock import static
from support.attention_checks import check, normal, operands
from support.op_table.attention import attention


def edges_of_bands_and_blocks(executor):
    queries, keys = (1, 4, 5, 8, 23, 25), (0, 1, 3, 16, 31, 33, 65, 256, 257, 515)
    check(executor, [operands(*sizes) for sizes in (*itertools.product(queries, keys), (0, 3), (1003, 300))])


def head_sizes(executor):
    for size, width in ((1, 1), (15, 15), (24, 24), (40, 48), (64, 70), (512, 3), (3, 509), (513, 2)):
        check(executor, [operands(29, 300, size, width)], size**-0.5)


def known_lengths(executor):
    for keys in (1, 10, 24, 48, 527):
        check(executor, [[*operands(7, keys), *normal((7, keys))]], known=True)


def masks_that_broadcast(executor):
    shapes = ((2, 3, 30, 300), (2, 1, 1, 300), (1, 1, 30, 300), (1, 3, 30, 1), (1, 1, 1, 1))
    check(executor, [[*operands(30, 300, batch=(2, 3)), mask] for mask in normal(*shapes)])
    # A mask can also stretch the scores, and the values the batch.
    check(executor, [normal((1, 1, 8), (1, 1, 8), (3, 300, 5), (1, 30, 300))])


def hidden_keys(executor):
    """Whole blocks are hidden before a query's first key, and after its last."""
    distance = np.arange(700)[:, None] - np.arange(700)
    seen = (distance >= 0, distance <= 0, abs(distance) < 3, distance > 300)
    fills = (-np.inf, np.finfo("float32").min, -1e4)
    masks = [np.where(each, 0, fill).astype("float32") for each in seen[:3] for fill in fills]
    masks.append(np.where(seen[3], 0, -np.inf).astype("float32"))
    check(executor, [[*operands(700, 700, batch=()), mask] for mask in masks])


def boolean_masks(executor):
    shapes = ((2, 30, 300), (2, 1, 300), (1, 30, 1))
    seen = [np.tri(30, 300, k, bool)[None] for k in (0, -1, 280)] + [each > 0 for each in normal(*shapes)]
    cases = [[*operands(30, 300), each] for each in seen]
    cases += [[*operands(keys, keys), np.tri(keys, dtype=bool)[None]] for keys in (1, 15, 33, 530)]
    for case in cases[:2]:
        # What is hidden does not count, whatever it is.
        case[1][:, -2:] = [[np.nan], [np.inf]]
    for fill in (-np.inf, -1e4, 0.5):
        check(executor, cases, around=lambda attend, *x, fill=fill: attend(*x[:3], None, x[3], fill=fill))
    check(executor, [[*case[:3], *normal(case[3].shape), case[3]] for case in cases])


def hidden_keys_that_are_not_finite(executor):
    """A hidden key's NaN or infinity reaches the result, as it does through the small ops."""
    cases = []
    for special, operand, fill in itertools.product((np.nan, np.inf), range(3), (-np.inf, -3.4e38)):
        mask = np.where(np.tri(30, 600, dtype=bool), 0, fill).astype("float32")
        cases.append(arrays := [*operands(30, 600, batch=()), mask])
        arrays[operand][(3, 40, 590)[operand], 2] = special
    check(executor, cases)
    # A query that sees nothing but the lowest float weighs all its keys alike.
    query, key, value = operands(30, 600, batch=())
    mask = np.full((30, 600), np.finfo("float32").min)
    mask[::2, 0] = 0
    check(executor, [[query, key, value, mask]])


def causal_without_a_mask(executor):
    cases = [operands(*each) for each in ((1, 5), (3, 300), (30, 30), (530, 530), (300, 40), (40, 300))]
    cases[-1][2][0, 290, 1] = np.nan
    for fill in (-np.inf, -1e4, 0.5):
        check(executor, cases, around=lambda attend, *x, fill=fill: attend(*x, is_causal=True, fill=fill))


def few_queries(executor):
    for size, width in ((64, 64), (19, 37)):
        lengths = itertools.product((1, 2, 4), (0, 1, 9, 256, 531))
        check(executor, [[*operands(*each, size, width), *normal(each)] for each in lengths], size**-0.5)


def heads_that_share_their_keys(executor):
    def grouped(attend, query, key, value, mask):
        return attend(query, key[:, None], value[:, None], mask, mask[:, :1] > -1)

    sizes = itertools.product((3, 7), (1, 2, 30))
    shapes = [((2, *each, 16), (2, 300, 16), (2, 300, 16), (2, *each, 300)) for each in sizes]
    check(executor, [normal(*each) for each in shapes], around=grouped)


def weights_of_nan_that_count_as_zero(executor):
    for width in (16, 513):
        cases = []
        for queries, special in itertools.product((4, 30), (0, np.inf)):
            cases.append(arrays := [*operands(queries, 300, 8, width), *normal((queries, 300))])
            arrays[2][0, 299, 3] = special
            arrays[3][0], arrays[3][1, 280], arrays[3][2, 5] = -np.inf, np.nan, np.inf
        check(executor, cases, around=lambda attend, *arrays: attend(*arrays, zeroes_nan=True))


def scores_that_keep_rising_or_falling(executor):
    ramps = (np.linspace(0, end, 900, dtype="float32")[None] for end in (5, -5, 150, -150))
    check(executor, [[*operands(9, 900), ramp - ramp.max()] for ramp in ramps])


def nan_and_infinity(executor):
    cases = []
    for special, operand, key in itertools.product((np.nan, np.inf), range(4), (0, 299, 599)):
        cases.append(arrays := [*operands(600, 600, batch=()), np.zeros((600, 600), "float32")])
        arrays[operand][(key, 2) if operand < 3 else (2, key)] = special
    check(executor, cases)


def strided_operands_and_an_epilogue(executor):
    def heads(attend, query, key, value, mask):
        query, key, value = (each.transpose([0, 2, 1, 3]) for each in (query, key, value))
        mixed = attend(query[:, :, ::-1], key[..., ::2], value, mask.transpose([1, 0]))
        return (abs(mixed) + 1).transpose([0, 2, 1, 3])

    def turned(attend, *arrays):
        return attend(*(each.transpose([1, 0]) for each in arrays)) * 2

    check(executor, [normal((2, 37, 3, 8), (2, 270, 3, 16), (2, 270, 3, 19), (270, 37))], around=heads)
    check(executor, [normal((8, 37), (8, 270), (19, 270))], known=True, around=turned)


each_scenario = pytest.mark.parametrize(
    "scenario",
    [
        edges_of_bands_and_blocks,
        head_sizes,
        known_lengths,
        masks_that_broadcast,
        hidden_keys,
        boolean_masks,
        hidden_keys_that_are_not_finite,
        causal_without_a_mask,
        few_queries,
        heads_that_share_their_keys,
        weights_of_nan_that_count_as_zero,
        scores_that_keep_rising_or_falling,
        nan_and_infinity,
        strided_operands_and_an_epilogue,
    ],
)


@pytest.mark.rotated
@pytest.mark.soak
@each_scenario
def test_attention(executor, scenario):
    scenario(executor)


@each_scenario
@pytest.mark.arm(cases=2)
def test_attention_on_each_cpu_target(cpu_target, thread_setting, scenario):
    oarlock.set_num_threads(3)
    scenario(static.Executor("cpu"))


@pytest.mark.parametrize("is_causal", [False, True])
def test_memory_does_not_grow_with_the_number_of_scores(is_causal):
    inputs = [static.data(name, [None, 4, 8]) for name in "qkv"]
    result = oarlock.nn.functional.scaled_dot_product_attention(*inputs, is_causal=is_causal, scale=1)
    run, (x,) = static.Executor("cpu").run, normal((3000, 4, 8))
    run(feed=dict.fromkeys("qkv", x[:600]), fetch_list=[result])
    tracemalloc.start()
    try:
        (mixed,) = run(feed=dict.fromkeys("qkv", x), fetch_list=[result])
        assert tracemalloc.get_traced_memory()[1] < 3000 * 3000 * 0.9
    finally:
        tracemalloc.stop()
    head, visible = np.float64(x[:, 2]), np.tri(3000, dtype=bool)[::97] if is_causal else True
    np.testing.assert_allclose(mixed[::97, 2], attention(head[::97], head, head, None, visible), atol=2e-5)
