"""Seeded random programs.

A size is a tuple with an entry for each of the `RUNS` sets of feeds, so the generator knows that an op is
valid in every run even where the program says None.
"""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import oarlock
from oarlock.nn import functional

RUNS = 3
ONE = (1,) * RUNS
MOST_ELEMENTS = 300_000
MOST_AXES = 5
SMALL_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 16, 17, 33)
ROW_SIZES = (15, 31, 32, 63, 64, 65, 100, 130)
SIZES_FOR_THREADS = (256, 301, 384, 515)


class Node(NamedTuple):
    variable: object
    sizes: tuple

    @property
    def rank(self):
        return len(self.sizes)

    @property
    def is_empty(self):
        """Whether it has no elements in some run."""
        return any(0 in size for size in self.sizes)


@dataclass
class RandomGraph:
    program: object
    startup: object
    feeds: list
    fetches: list
    initial_state: dict

    def __str__(self):
        shapes = ({name: array.shape for name, array in feed.items()} for feed in self.feeds)
        fetched = [variable.name for variable in self.fetches]
        return "\n".join([str(self.program), f"fetches: {fetched}", *(f"feed: {each}" for each in shapes)])

    def start(self, executor):
        """A new scope that holds the initial state."""
        scope = oarlock.static.Scope()
        executor.run(self.startup, scope=scope)
        for name, value in self.initial_state.items():
            scope.find_var(name).get_tensor().set(value, executor.place)
        return scope

    def state(self, scope):
        return {name: np.array(scope.find_var(name).get_tensor()) for name in self.initial_state}


def random_graph(seed, writes_windows=False):
    program, startup = oarlock.static.Program(), oarlock.static.Program()
    with oarlock.static.program_guard(program, startup), oarlock.utils.unique_name.guard():
        generator = _Generator(seed, writes_windows)
        fetches = generator.build()
    return RandomGraph(program, startup, generator.feeds, fetches, generator.initial_state)


def _each_run(function, *sizes):
    return tuple(function(*values) for values in zip(*sizes, strict=True)) if sizes else ONE


def _count(sizes):
    return _each_run(lambda *values: math.prod(values), *sizes)


def _fits(sizes):
    nonzero = [_each_run(lambda value: max(value, 1), size) for size in sizes]
    return len(sizes) <= MOST_AXES and max(_count(nonzero)) <= MOST_ELEMENTS


def _broadcast(*shapes):
    """The sizes of the shapes broadcast together, or None if that fails in some run."""
    try:
        results = [
            np.broadcast_shapes(*([size[run] for size in sizes] for sizes in shapes)) for run in range(RUNS)
        ]
    except ValueError:
        return None
    return tuple(zip(*results, strict=True))


UNARY = (
    oarlock.tanh,
    oarlock.sin,
    oarlock.erf,
    oarlock.abs,
    oarlock.neg,
    oarlock.square,
    oarlock.assign,
    functional.relu,
    functional.sigmoid,
    lambda x: x * 0.5 + 0.25,
    lambda x: oarlock.scale(x, -0.75, 0.5),
    lambda x: oarlock.exp(oarlock.tanh(x)),
    lambda x: oarlock.log(x * x + 1),
    lambda x: oarlock.sqrt(x * x + 1),
)
BINARY = (
    *[oarlock.add, oarlock.subtract, oarlock.multiply] * 3,
    oarlock.maximum,
    oarlock.minimum,
    lambda x, y: x / (y * y + 1),
    lambda x, y: oarlock.where(x > y, x * 0.5, y),
)
ACTIVATIONS = (functional.relu, functional.relu, functional.sigmoid, oarlock.tanh, lambda x: x * 0.125)


class _Generator:
    """Each step takes a node and returns a new one, or None if it does not apply to that node."""

    def __init__(self, seed, writes_windows):
        self.writes_windows = writes_windows
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.dtype = self.random.choice(["float32", "float32", "float64"])
        self.feeds = [{} for _ in range(RUNS)]
        self.initial_state = {}
        self.inputs, self.states, self.nodes = [], [], []
        # Few sizes, so that many shapes are square and a confused axis raises no error.
        self.pool = [self.new_size(SMALL_SIZES) for _ in range(self.random.randint(1, 3))]
        if self.chance(0.07):
            self.pool = [self.new_size(SIZES_FOR_THREADS) for _ in range(2)] + self.pool[1:2]
        elif self.chance(0.3):
            self.pool.append(self.new_size(ROW_SIZES))

    def build(self):
        weights = {
            self.unary: 4,
            self.binary: 6,
            self.reduce: 4,
            self.softmax: 1.5,
            self.matmul: 2.5,
            self.cast: 1,
            self.transpose: 2,
            self.reshape: 1.5,
            self.flatten: 1,
            self.index: 2.5,
            self.gather: 0.7,
            self.expand: 1,
            self.concat: 1.5,
        }
        if self.writes_windows:
            weights |= {self.write_window: 14, self.index: 6, self.concat: 3}
        self.new_input(self.some_sizes())
        if self.chance(0.7 if self.writes_windows else 0.35):
            self.new_states()
            weights[self.update_state] = 2
            if self.writes_windows:
                weights[self.write_state_window] = 14
        for _ in range(self.random.randint(3, 14)):
            (step,) = self.random.choices(list(weights), list(weights.values()))
            if (node := step(self.some_node())) is not None:
                self.nodes.append(node)
        fetches = [self.nodes[-1].variable]
        if self.chance(0.45):
            fetches += self.gradients()
        if self.states and not (self.writes_windows and self.chance(0.7)):
            self.update_state(self.some_node())
        return fetches + [self.random.choice(self.nodes).variable for _ in range(self.random.randint(0, 3))]

    def chance(self, probability):
        return self.random.random() < probability

    def new_size(self, choices):
        def one():
            return 0 if self.chance(0.03) else self.random.choice(choices)

        return (one(),) * RUNS if self.chance(0.5) else tuple(one() for _ in range(RUNS))

    def some_sizes(self):
        sizes = tuple(self.random.choices(self.pool, k=self.random.choice([1, 2, 2, 2, 3, 3, 4])))
        while not _fits(sizes):
            sizes = sizes[1:]
        return sizes

    def some_node(self):
        """Mostly the newest, which makes long chains; otherwise any, which makes shared values."""
        return self.nodes[-1] if self.chance(0.6) else self.random.choice(self.nodes)

    def some_axis(self, node):
        return self.random.randrange(-node.rank, node.rank)

    def values(self, shape):
        return self.numbers.uniform(-1.5, 1.5, shape).astype(self.dtype)

    def new_input(self, sizes):
        name = f"input_{len(self.feeds[0])}"
        declared = [size[0] if len(set(size)) == 1 and self.chance(0.85) else None for size in sizes]
        node = Node(oarlock.static.data(name, declared, self.dtype), tuple(sizes))
        node.variable.stop_gradient = False
        for run, feed in enumerate(self.feeds):
            feed[name] = self.values([size[run] for size in sizes])
        self.inputs.append(node)
        self.nodes.append(node)
        return node

    def narrowed(self, sizes):
        """Sizes that broadcast to `sizes`: some dropped, some 1, and some 1 in certain runs only."""

        def narrow(size):
            if self.chance(0.15):
                return tuple(1 if self.chance(0.5) else value for value in size)
            return ONE if self.chance(0.25) else size

        return tuple(map(narrow, sizes[self.random.randint(0, len(sizes)) if self.chance(0.4) else 0 :]))

    def node_or_input(self, suits, sizes):
        """A node whose sizes suit, or else a new input with `sizes`."""
        candidates = [node for node in self.nodes if suits(node.sizes)]
        return self.random.choice(candidates) if candidates and self.chance(0.6) else self.new_input(sizes)

    def combine(self, first, second):
        operands = self.random.sample([first.variable, second.variable], 2)
        return Node(self.random.choice(BINARY)(*operands), _broadcast(first.sizes, second.sizes))

    def unary(self, node):
        return Node(self.random.choice(UNARY)(node.variable), node.sizes)

    def binary(self, node):
        def suits(sizes):
            return (result := _broadcast(sizes, node.sizes)) is not None and _fits(result)

        return self.combine(node, self.node_or_input(suits, self.narrowed(node.sizes)))

    def reduce(self, node):
        if not node.rank:
            return None
        axes = self.random.sample(
            range(node.rank), self.random.randint(1, node.rank) if self.chance(0.5) else 1
        )
        functions = [oarlock.sum, oarlock.sum, oarlock.mean]
        if not any(0 in node.sizes[axis] for axis in axes):
            functions += [oarlock.max, oarlock.min]
        keepdim = self.chance(0.5)
        if oarlock.max in functions and len(axes) == 1 and self.chance(0.1):
            variable = oarlock.argmax(node.variable, axes[0], keepdim=keepdim).astype(self.dtype)
        else:
            variable = self.random.choice(functions)(node.variable, axis=axes, keepdim=keepdim)
        kept = [(axis, size) for axis, size in enumerate(node.sizes) if keepdim or axis not in axes]
        result = Node(variable, tuple(ONE if axis in axes else size for axis, size in kept))
        # Without keepdim, the result may broadcast back along axes other than those it came from.
        back = _broadcast(result.sizes, node.sizes)
        if back is None or not _fits(back) or self.chance(0.35):
            return result
        self.nodes.append(result)
        return self.combine(node, result)

    def softmax(self, node):
        if not node.rank:
            return None
        function = self.random.choice([functional.softmax, functional.log_softmax])
        return Node(function(node.variable, self.some_axis(node)), node.sizes)

    def matmul(self, node):
        if node.rank < 2:
            return None
        transpose_x, transpose_y = self.chance(0.3), self.chance(0.3)
        rows, depth = node.sizes[-2:][:: -1 if transpose_x else 1]

        def result_sizes(sizes):
            if len(sizes) < 2 or sizes[-1 if transpose_y else -2] != depth:
                return None
            if (batch := _broadcast(node.sizes[:-2], sizes[:-2])) is None:
                return None
            result = (*batch, rows, sizes[-2 if transpose_y else -1])
            return result if _fits(result) and _fits(sizes) else None

        matrix = (depth, self.random.choice(self.pool))[:: -1 if transpose_y else 1]
        sizes = (*(self.narrowed(node.sizes[:-2]) if self.chance(0.5) else ()), *matrix)
        if result_sizes(sizes) is None:
            return None
        other = self.node_or_input(result_sizes, sizes)
        product = oarlock.matmul(node.variable, other.variable, transpose_x, transpose_y)
        result = Node(product, result_sizes(other.sizes))
        if self.chance(0.6):
            self.nodes.append(result)
            bias = self.new_input(result.sizes[-1:] if self.chance(0.7) else self.narrowed(result.sizes))
            result = Node(result.variable + bias.variable, result.sizes)
        if self.chance(0.6):
            self.nodes.append(result)
            result = Node(self.random.choice(ACTIVATIONS)(result.variable), result.sizes)
        return result

    def cast(self, node):
        through = self.random.choice(["float32", "float64", "float16", "int32", "int64", "bool"])
        if through in ("float32", "float64"):
            return Node(node.variable.astype(through), node.sizes)
        bounded = oarlock.clip(node.variable, -100, 100) if through != "bool" else node.variable > 0.25
        return Node(bounded.astype(through).astype(self.dtype), node.sizes)

    def transpose(self, node):
        order = self.random.sample(range(node.rank), node.rank)
        return Node(oarlock.transpose(node.variable, order), tuple(node.sizes[axis] for axis in order))

    def size_of(self, node, axis):
        declared = node.variable.shape[axis]
        return declared if declared >= 0 else oarlock.shape(node.variable)[axis]

    def reshape(self, node):
        """Into its own sizes in another order, one of them perhaps split in two or left to be inferred."""
        if not node.rank or node.is_empty:
            return None
        order = self.random.sample(range(node.rank), node.rank) if self.chance(0.6) else range(node.rank)
        shape, sizes = [self.size_of(node, axis) for axis in order], [node.sizes[axis] for axis in order]
        axis, factor = self.random.randrange(node.rank), self.random.choice([1, 2, 2, 3, 4])
        if node.rank < MOST_AXES and not any(value % factor for value in sizes[axis]):
            shape[axis : axis + 1] = [-1, factor]
            sizes[axis : axis + 1] = [tuple(value // factor for value in sizes[axis]), (factor,) * RUNS]
        return Node(oarlock.reshape(node.variable, shape), tuple(sizes))

    def flatten(self, node):
        if node.rank < 2:
            return None
        first, last = sorted(self.random.sample(range(node.rank), 2))
        sizes = (*node.sizes[:first], _count(node.sizes[first : last + 1]), *node.sizes[last + 1 :])
        return Node(oarlock.flatten(node.variable, first, last), sizes)

    def index(self, node):
        entries, sizes = self.some_window(node)
        return Node(node.variable[entries], sizes)

    def some_window(self, node):
        entries, sizes = [], []
        for size in node.sizes:
            if node.rank < MOST_AXES and None not in entries and self.chance(0.12):
                entries.append(None)
                sizes.append(ONE)
            if min(size) > 0 and self.chance(0.2):
                entries.append(self.random.randrange(-min(size), min(size)))
                continue
            window = slice(None)
            if self.chance(0.6):
                step = self.random.choice([1, 1, 1, -1, -1, 2, -2, 3])
                bounds = self.random.choice([None, None, 1, 2]), self.random.choice([None, None, -1, 5])
                window = slice(*bounds[:: 1 if step > 0 else -1], step)
            entries.append(window)
            sizes.append(tuple(len(range(value)[window]) for value in size))
        return tuple(entries), tuple(sizes)

    def new_index(self, size, sizes):
        """Fed indices into an axis of `size`."""
        name = f"index_{len(self.feeds[0])}"
        for run, feed in enumerate(self.feeds):
            feed[name] = np.asarray(self.numbers.integers(0, size[run], [each[run] for each in sizes]))
        return oarlock.static.data(
            name, [each[0] if len(set(each)) == 1 else None for each in sizes], "int64"
        )

    def written(self, old, sizes):
        """What to write to a window that holds `old`: often a part of the same tensor."""
        if self.chance(0.35):
            changes = [lambda x: x + 1, oarlock.tanh, *[lambda x: x[::-1]] * bool(sizes)]
            return self.random.choice(changes)(old)
        value = self.node_or_input(lambda each: _broadcast(each, sizes) == sizes, self.narrowed(sizes))
        return value.variable.astype(old.dtype)

    def write_window(self, node):
        x, kind = node.variable, self.random.choice(["slices"] * 3 + ["position", "rows", "add", "elements"])
        if kind == "slices" or not node.rank or node.is_empty:
            entries, sizes = self.some_window(node)
            return Node(oarlock.static.setitem(x, entries, self.written(x[entries], sizes)), node.sizes)
        axis, count = self.random.randrange(node.rank), self.random.choice(self.pool)
        counts = () if kind == "position" else (count,)
        sizes = (*node.sizes[:axis], *counts, *node.sizes[axis + 1 :])
        if not _fits(sizes):
            return None
        if kind == "elements":
            index = self.new_index(node.sizes[axis], sizes)
            old = oarlock.take_along_axis(x, index, axis, broadcast=False)
            value = self.written(old, sizes) + oarlock.zeros_like(old)
            return Node(oarlock.put_along_axis(x, index, value, axis, broadcast=False), node.sizes)
        index = self.new_index(node.sizes[axis], counts)
        entries = [*[slice(None)] * axis, index]
        if axis and kind != "add" and self.chance(0.4):
            entries[0] = slice(None, None, -1)
        value = self.written(old := x[tuple(entries)], sizes)
        if kind == "add":
            return Node(oarlock.index_add(x, index, axis, value + oarlock.zeros_like(old)), node.sizes)
        return Node(oarlock.static.setitem(x, tuple(entries), value), node.sizes)

    def write_state_window(self, _):
        state = self.random.choice(self.states)
        if self.chance(0.15):
            self.nodes.append(Node(oarlock.assign(state.variable), state.sizes))
        if (changed := self.write_window(state)) is not None:
            oarlock.assign(changed.variable, output=state.variable)
        return state

    def gather(self, node):
        if not node.rank or node.is_empty:
            return None
        axis, count = self.random.randrange(node.rank), self.random.choice(self.pool)
        sizes = (*node.sizes[:axis], count, *node.sizes[axis + 1 :])
        if not _fits(sizes):
            return None
        name = f"index_{len(self.feeds[0])}"
        for feed, limit, length in zip(self.feeds, node.sizes[axis], count, strict=True):
            feed[name] = self.numbers.integers(0, limit, length)
        return Node(oarlock.gather(node.variable, oarlock.static.data(name, [None], "int64"), axis), sizes)

    def expand(self, node):
        axis, size = self.random.randint(0, node.rank), self.random.choice(self.pool)
        sizes = (*node.sizes[:axis], size, *node.sizes[axis:])
        if not _fits(sizes):
            return None
        wanted = size[0] if len(set(size)) == 1 else self.size_of(self.new_input([size]), 0)
        shape = [wanted if each == axis else -1 for each in range(len(sizes))]
        return Node(oarlock.expand(oarlock.unsqueeze(node.variable, axis), shape), sizes)

    def concat(self, node):
        if not node.rank:
            return None
        axis = self.random.randrange(node.rank)

        def along(size, sizes=node.sizes):
            return (*sizes[:axis], size, *sizes[axis + 1 :])

        def suits(sizes):
            return len(sizes) == node.rank and along(ONE, sizes) == along(ONE)

        parts = [node]
        for _ in range(self.random.randint(1, 2)):
            sizes = along(self.random.choice(self.pool))
            parts.append(self.node_or_input(suits, sizes) if _fits(sizes) else node)
        self.random.shuffle(parts)
        sizes = along(_each_run(lambda *values: sum(values), *(part.sizes[axis] for part in parts)))
        return Node(oarlock.concat([part.variable for part in parts], axis), sizes) if _fits(sizes) else None

    def gradients(self):
        result = self.nodes[-1]
        loss = (
            result.variable * self.new_input(result.sizes).variable if self.chance(0.6) else result.variable
        )
        sources = [node.variable for node in self.inputs]
        found = [each for each in oarlock.static.gradients([loss.sum()], sources) if each is not None]
        if found and self.chance(0.15):
            again = oarlock.static.gradients([oarlock.sin(found[0]).sum()], sources)
            found += [each for each in again if each is not None]
        return self.random.sample(found, min(len(found), 4))

    def new_states(self):
        """Two of one shape, so that they can be swapped."""
        rows, columns = (self.random.choice(self.pool)[0] for _ in range(2))
        shape = self.random.choice([[rows], [rows, rows], [rows, rows], [rows, columns], []])
        for name in ("state_0", "state_1"):
            variable = oarlock.static.create_global_var(shape, 0.0, self.dtype, persistable=True, name=name)
            self.initial_state[variable.name] = self.values(shape)
            self.states.append(Node(variable, tuple((size,) * RUNS for size in shape)))
        self.nodes += self.states

    def rearranged(self, state):
        """The state as it is, reversed or transposed: a view that an update in place would trample."""
        views = [lambda x: x]
        if state.rank:
            views += [lambda x: x[::-1], lambda x: x[..., ::-1], lambda x: oarlock.concat([x[1:], x[:1]])]
        if state.rank == 2 and state.sizes[0] == state.sizes[1]:
            views += [lambda x: x.T, lambda x: x.T, lambda x: oarlock.tanh(x @ x)]
        if state.rank and not state.is_empty:
            views += [lambda x: x - x[0], lambda x: x - x.mean(axis=-1, keepdim=True)]
        return self.random.choice(views)(state.variable)

    def update_state(self, node):
        state, other = self.random.sample(self.states, 2)
        if self.chance(0.3):
            old = oarlock.assign(self.rearranged(state))
            oarlock.assign(self.rearranged(other), output=state.variable)
            oarlock.assign(old, output=other.variable)
            return Node(old, state.sizes)
        value = self.rearranged(state)
        if self.chance(0.7):
            if _broadcast(node.sizes, state.sizes) != state.sizes:
                node = self.random.choice([state, other, Node(oarlock.tanh(node.variable.sum()), ())])
            value = (value * 0.5 + node.variable).astype(self.dtype)
        oarlock.assign(value, output=state.variable)
        return state
