"""Time a million warm look-ups in the device context pool beside a million in a dictionary."""

import timeit

import oarlock
from timing import format_seconds

LOOKUPS = 1_000_000
ROUNDS = 5
STATEMENTS = ["dictionary[place]", "dictionary.get(place)", "pool.get(place)"]


def main() -> None:
    place = oarlock.CPUPlace()
    pool = oarlock.DeviceContextPool.instance()
    names = {"place": place, "pool": pool, "dictionary": {place: pool.get(place)}}
    rounds = [
        [timeit.timeit(statement, number=LOOKUPS, globals=names) for statement in STATEMENTS]
        for _ in range(ROUNDS)
    ]
    best = [min(times) for times in zip(*rounds, strict=True)]
    print(f"{'look-up':<24}{'a million':>10}{'ratio':>8}")
    for statement, seconds in zip(STATEMENTS, best, strict=True):
        print(f"{statement:<24}{format_seconds(seconds):>10}{seconds / best[0]:>8.2f}")


if __name__ == "__main__":
    main()
