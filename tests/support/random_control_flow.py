"""Seeded random programs of nested branches and loops, on [batch, 4] matrices."""

import numpy as np

import oarlock
from oarlock import static
from oarlock.graph.ops.loops import append_scan
from oarlock.static.nn import cond, switch_case, while_loop

WIDTH, STEPS = 4, 3


class RandomControlFlow:
    """`results` are computed from the feeds `x` and `sequence`, a fed `limit`, and two weights."""

    def __init__(self, seed):
        self._random = random = np.random.default_rng(seed)
        batch, steps = (None if random.random() < 0.5 else size for size in (2, STEPS))
        self.x = static.data("x", [batch, WIDTH], "float64")
        self.sequence = static.data("sequence", [steps, batch, WIDTH], "float64")
        self.x.stop_gradient = self.sequence.stop_gradient = False
        self._limit = static.data("limit", [], "int64")
        self.weights = [oarlock.create_parameter([WIDTH, WIDTH], "float64") for _ in range(2)]
        self.results = self._block([self.x, self.sequence[0]], 2, depth=int(random.integers(1, 4)))

    def feed(self, limit):
        x, sequence = (self._random.normal(size=shape) for shape in [(2, WIDTH), (STEPS, 2, WIDTH)])
        return {"x": x, "sequence": sequence, "limit": np.array(limit)}

    def _pick(self, items):
        return items[self._random.integers(len(items))]

    def _block(self, visible, count, depth):
        """Returns `count` matrices. Some may be the very ones that it was given."""
        values = list(visible)
        steps = [self._arithmetic] * int(self._random.integers(3))
        steps += [self._pick([self._cond, self._switch, self._while, self._scan, self._buffer])] * bool(depth)
        for step in self._random.permutation(steps):
            values += step(values, depth - 1)
        return [values[-1], *(self._pick(values) for _ in range(count - 1))][:: self._pick([1, -1])]

    def _arithmetic(self, values, _):
        a, b, weight = self._pick(values[-3:]), self._pick(values), self._pick(self.weights)
        ways = [
            lambda: (a @ weight + b).tanh(),
            lambda: oarlock.matmul(a, weight, transpose_y=True) * 0.5,
            lambda: a @ (weight * 0.3).exp().T / 4,
            lambda: a * b.sin(),
            lambda: a - b.mean(1, keepdim=True),
            lambda: oarlock.flip(a, [1]),
            lambda: oarlock.concat([a[:, 1:], b[:, :1]], 1),
            lambda: oarlock.ones_like(a),
            lambda: a + oarlock.to_tensor(np.arange(WIDTH) / 8),
        ]
        return [self._pick(ways)()]

    def _cond(self, values, depth):
        predicate = self._pick([lambda: self._limit > 1, lambda: self._pick(values).sum() > 0.123])()
        return cond(predicate, *[lambda: self._block(values, 2, depth)] * 2)

    def _switch(self, values, depth):
        numbers = self._pick([(0, 1, 2), (3, 0, -7)])
        return switch_case(self._limit, dict.fromkeys(numbers, lambda: self._block(values, 1, depth)))

    def _repeatable(self, build):
        """A loop's body may be traced more than once, and must be the same each time."""
        state = self._random.bit_generator.state

        def body(*arguments):
            self._random.bit_generator.state = state
            return build(*arguments)

        return body

    def _while(self, values, depth):
        first = [oarlock.zeros([], "int64"), self._pick(values), self._pick(values)]
        goes_on = self._pick(
            [lambda i, *_: i < self._limit, lambda i, a, _: (i < self._limit) & (a.abs().sum() > 0.123)]
        )
        body = self._repeatable(lambda i, *carried: [i + 1, *self._block([*values, *carried], 2, depth)])
        return while_loop(goes_on, body, first)[1:]

    def _scan(self, values, depth):
        def step(carried, slices):
            *following, output = self._block([*values, *carried, *slices], 3, depth)
            return following, [output]

        first, reverse = [self._pick(values), self._pick(values)], self._pick([False, True])
        last, (stacked,) = append_scan(self._repeatable(step), first, [self.sequence], reverse)
        return [*last, stacked[0] - stacked[-1] * 0.5]

    def _buffer(self, values, depth):
        def written(i, rows):
            rows = rows.clone()
            reads = [lambda: rows[(i + 2) % STEPS], lambda: self.sequence[i : i + 2].mean(0)]
            rows[i] = self._block([*values, self._pick(reads)()], 1, depth)[0]
            return rows

        def body(i, rows):
            if self._pick([False, True]):
                return i + 1, cond(i != 1, lambda: written(i, rows), lambda: rows)
            return i + 1, written(i, rows)

        first = [oarlock.zeros([], "int64"), self._pick([self.sequence, self.sequence * 0.5])]
        _, rows = while_loop(lambda i, _: i < self._limit, self._repeatable(body), first)
        return [rows[0], rows[1] + rows[2]]
