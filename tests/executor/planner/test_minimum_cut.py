"""The choice of sides, against brute force on random hypergraphs."""

import itertools
import random

import networkx as nx
import pytest

from oarlock.executor.planner.passes.choices.cut import Hyperedge, choose_sides


def hyperedges(weighted):
    return [Hyperedge(ends, lambda weight=weight: weight) for ends, weight in weighted]


def cost(weighted, sides):
    return sum(weight for ends, weight in weighted if len({sides.get(end, end) for end in ends}) > 1)


@pytest.mark.parametrize("heaviest", [2, 100, 2**130])
def test_no_other_choice_is_cheaper(heaviest):
    for seed in range(200):
        generator = random.Random(seed)
        items = "abcdefg"[: generator.randint(1, 7)]
        weighted = [
            (
                generator.choices([*items, True, False], k=generator.randint(1, 4)),
                generator.randint(0, heaviest),
            )
            for _ in range(generator.randint(0, 12))
        ]
        preferred = {item: generator.random() < 0.5 for item in items}
        choices = itertools.product([False, True], repeat=len(items))
        least = min(cost(weighted, dict(zip(items, sides, strict=True))) for sides in choices)
        chosen = choose_sides(preferred, hyperedges(weighted))
        assert cost(weighted, chosen) == least, seed
        if cost(weighted, preferred) == least and all(weight for _, weight in weighted):
            assert chosen == preferred, seed


def test_each_region_that_needs_a_cut_gets_a_network_of_its_own(monkeypatch):
    sizes, solve = [], nx.flow.preflow_push
    monkeypatch.setattr(
        nx.flow,
        "preflow_push",
        lambda network, *ends: sizes.append(len(network)) or solve(network, *ends),
    )
    # The preferred side cuts the lightest edge of the odd regions, so those need no search.
    names = [str(number) for number in range(100)]
    weighted = [
        each for name in names for each in [([True, name], 2), ([name, False], 1 if int(name) % 2 else 3)]
    ]
    chosen = choose_sides(dict.fromkeys(names, True), hyperedges(weighted))
    assert list(chosen.values()) == [False, True] * 50
    assert sizes == [7] * 50
