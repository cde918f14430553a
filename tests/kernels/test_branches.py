"""The branches of a CUDA graph keep every order that matters, and no other."""

import random

from oarlock.kernels.gpu.branches import Footprint, Span, assign_branches


def conflict(later, earlier):
    pairs = ((later.writes, earlier.writes), (later.writes, earlier.reads), (later.reads, earlier.writes))
    return (later.commits and earlier.has_checks) or any(
        one.owner == other.owner and one.start < other.end and other.start < one.end
        for mine, theirs in pairs
        for one in mine
        for other in theirs
    )


def test_each_launch_follows_all_that_it_conflicts_with():
    choose = random.Random(0)

    def spans(most):
        starts = [choose.randrange(200) for _ in range(choose.randint(0, most))]
        return [Span(choose.randrange(3), start, start + choose.randint(1, 12)) for start in starts]

    footprints = [
        Footprint(spans(3), spans(2), choose.random() < 0.1, choose.random() < 0.1) for _ in range(200)
    ]
    ends, ancestors = {}, []
    for number, (branch, awaited) in enumerate(assign_branches(footprints)):
        parents = [*awaited, *ends.get(branch, ())]
        ancestors.append(set(parents).union(*(ancestors[each] for each in parents)))
        ends[branch] = [number]
        needed = {each for each in range(number) if conflict(footprints[number], footprints[each])}
        assert needed <= ancestors[number]


def test_independent_chains_get_a_branch_each_and_never_wait():
    footprints = [Footprint([Span(9), Span(chain)], [Span(chain)]) for _ in range(100) for chain in range(3)]
    assert list(assign_branches(footprints)) == [(chain, []) for _ in range(100) for chain in range(3)]
