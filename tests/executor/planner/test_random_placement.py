"""Random programs with device guards, reassigned variables and state give the CPU's results on a device.

All values are small whole numbers, so results must be equal and not merely close.
"""

import random

import numpy as np

import oarlock
from oarlock import static

COLUMNS = 3
DEVICES = ["cpu", "cpu", "gpu", None, None]


class RandomProgram:
    """`tensors` have the fed number of rows, `rows` are vectors, and `integers` are 0-d and at least 0."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.main, self.startup = static.Program(), static.Program()
        with static.program_guard(self.main, self.startup), oarlock.utils.unique_name.guard():
            x = static.data("x", [None, COLUMNS], "float32")
            self.tensors = [x, static.data("y", [None, COLUMNS], self.pick(["float32", "float64", "int32"]))]
            self.rows = [static.create_global_var([COLUMNS], each, "float32", True) for each in (1, 2)]
            counter = static.create_global_var([], 1, "int64", True)
            self.integers = [counter, static.data("n", [], "int64"), oarlock.shape(x)[0]]
            self.state = [*self.rows, counter]
            for _ in range(self.random.randint(3, 14)):
                with static.device_guard(self.pick(DEVICES)):
                    self.extend()
            everything = self.tensors + self.rows + self.integers
            self.fetches = self.random.choices(everything, k=self.random.randint(0, 3))
            self.fetches += [pool[-1] for pool in (self.tensors, self.rows) if self.random.random() < 0.7]

    def pick(self, choices):
        return self.random.choice(choices)

    def extend(self):
        pool, make = self.pick(
            [(self.tensors, self.tensor), (self.rows, self.row), (self.integers, self.integer)]
        )
        value = self.branch(make) if self.random.random() < 0.12 else make()
        if self.random.random() < 0.4:
            target = self.pick([each for each in pool if not each.is_data] or [value])
            with static.device_guard(self.pick(DEVICES)):
                oarlock.assign(value if value.dtype == target.dtype else value.astype(target.dtype), target)
        else:
            pool.append(value)

    def branch(self, make):
        def body():
            with static.device_guard(self.pick(DEVICES)):
                return make().astype("int64" if make == self.integer else "float32")

        return static.nn.cond(self.pick(self.integers) % 2 == 0, body, body)

    def tensor(self):
        x, y, row, number = map(self.pick, (self.tensors, self.tensors, self.rows, self.integers))
        cut = number % (COLUMNS + 1)
        return self.pick(
            [
                lambda: (x + y) % 7,
                lambda: (x * row - number) % 5,
                lambda: oarlock.maximum(x.astype("float16"), y.astype("float16")),
                lambda: oarlock.full(oarlock.shape(x), number, "float32"),
                lambda: oarlock.concat(oarlock.split(x, [cut, -1], 1)[::-1], 1),
                lambda: oarlock.concat([x, y], number % 2)[: oarlock.shape(x)[0], :COLUMNS],
                lambda: x.tile([number % 3 + 1, 1]).reshape([-1, oarlock.shape(y)[0], COLUMNS]).max(0),
                lambda: x.astype("float32") @ oarlock.to_tensor(np.eye(COLUMNS, dtype="float32")[::-1]),
                lambda: x,
            ]
        )()

    def row(self):
        x, row, other, number = map(self.pick, (self.tensors, self.rows, self.rows, self.integers))
        return self.pick(
            [
                lambda: (row + other) % 7,
                lambda: x.sum(0) % 5,
                lambda: x[number % oarlock.shape(x)[0]],
                lambda: oarlock.arange(number, number + COLUMNS, dtype="float32").reshape([COLUMNS]),
                lambda: oarlock.floor(row * 0.5) + oarlock.to_tensor([1.0, 0.0, 2.0]),
                lambda: oarlock.full([COLUMNS], other[0], "float32"),
                lambda: row,
            ]
        )()

    def integer(self):
        x, row, first, second = map(self.pick, (self.tensors, self.rows, self.integers, self.integers))
        return self.pick(
            [
                lambda: oarlock.minimum(first + second, oarlock.full([], 9, "int64")),
                lambda: first.astype("int32") * 2 // 3,
                lambda: (first * second + 1) % 5,
                lambda: oarlock.shape(x)[0] * 2,
                lambda: oarlock.numel(oarlock.arange(first)),
                lambda: oarlock.argmax(row),
                lambda: oarlock.to_tensor(2),
                lambda: first,
            ]
        )()


def history(program, seed, place, mode):
    """What three steps fetch, and the state that they leave."""
    generator, results = np.random.default_rng(seed), []
    executor = static.Executor(place, mode=mode)
    with static.scope_guard(static.Scope()):
        executor.run(program.startup)
        for count in (4, 1, 4):
            feed = {"n": generator.integers(0, 4, ())}
            for name in ("x", "y"):
                dtype = program.main.global_block().var(name).dtype
                feed[name] = generator.integers(0, 5, (count, COLUMNS)).astype(dtype)
            results += executor.run(program.main, feed, program.fetches)
        return results + [
            np.array(static.global_scope().find_var(each.name).get_tensor()) for each in program.state
        ]


def pytest_generate_tests(metafunc):
    first, count = map(metafunc.config.getoption, ("first_seed", "random_graphs"))
    metafunc.parametrize("seed", range(first, first + count // 2))


def test_placement_never_changes_a_result(device, seed):
    program = RandomProgram(seed)
    expected = history(program, seed, oarlock.CPUPlace(), "reference")
    for mode in ("reference", "compiled"):
        for actual, wanted in zip(history(program, seed, device, mode), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True, err_msg=f"{mode}\n{program.main}")
