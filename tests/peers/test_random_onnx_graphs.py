"""Seeded random ONNX graphs against ONNX Runtime, with weights that are fed, set and trained.

Their names are those that Oarlock generates, and built layers with some of those names train beside them.
"""

import numpy as np
import onnxruntime
import pytest
from onnx import ValueInfoProto, helper, numpy_helper

import oarlock
from oarlock import static

STEMS = ["add", "multiply", "matmul", "assign", "fill_constant", "assign_value", "reshape", "where", "cond"]
NAMES = [
    *(f"{stem}_{number}.tmp_0" for stem in STEMS for number in range(4)),
    *(
        f"fc_{number}.{kind}_0{suffix}"
        for number in range(3)
        for kind in "wb"
        for suffix in ("", "@1", "@GRAD")
    ),
    *("learning_rate_0", "learning_rate_1", "@random_state", "@seeded_random_state"),
]


class RandomGraph:
    """Every value between its steps has the shape [N, 3]. Each initializer is an input with a default."""

    def __init__(self, seed, dtype):
        self.random, self.dtype = np.random.default_rng(seed), np.dtype(dtype)
        self._names = map(
            str, [*self.random.permutation(NAMES), *(f"value_{number}" for number in range(99))]
        )
        self.nodes, self.defaults, self._draws, self.values = [], {}, {}, ["x"]
        self._scalars = []
        for _ in range(self.random.integers(3, 8)):
            self.values.append(self._step(self.values[-1], self._choice(self.values)))
        if self.values[-1] == "x":
            self.values.append(self._node("Neg", "x"))

    def _choice(self, options):
        return options[self.random.integers(len(options))]

    def _node(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [name := next(self._names)], **attributes))
        return name

    def _initializer(self, draw):
        self._draws[name := next(self._names)] = draw
        self.defaults[name] = draw()
        return name

    def _weight(self, *shape):
        """Positive, so that it can be a divisor or an exponent. A single number may have several uses."""
        if shape == (1,) and self._scalars and self.random.random() < 0.5:
            return self._choice(self._scalars)
        name = self._initializer(lambda: np.asarray(self.random.uniform(0.5, 1.5, shape), self.dtype))
        self._scalars += [name] * (shape == (1,))
        return name

    def _integers(self, *options):
        return self._initializer(lambda: np.int64(self._choice(options)))

    def _branch(self, op, x):
        node = helper.make_node(op, [x], [name := next(self._names)])
        return helper.make_graph([node], op, [], [ValueInfoProto(name=name)])

    def _step(self, x, other):
        node, weight, small = self._node, self._weight, self._choice([(), (1,), (1,), (3,)])
        steps = [
            lambda: node(self._choice(["Add", "Sub", "Mul", "Div"]), x, weight(*small)),
            lambda: node(self._choice(["Add", "Mul"]), x, node("Tanh", other)),
            lambda: node(self._choice(["Identity", "Softmax", "Sigmoid", "Relu"]), x),
            lambda: node("Div", node("MatMul", x, weight(3, 3)), weight(*small)),
            lambda: node("Gemm", x, weight(3, 3), weight(3), transB=1, alpha=0.5),
            lambda: node("Pow", node("Add", node("Sigmoid", x), weight(1)), weight(*small)),
            lambda: node("Clip", x, "", node("Neg", weight(*small[:1] and (1,)))),
            lambda: node("LayerNormalization", x, weight(3), weight(3), epsilon=0.25),
            lambda: node("Gather", x, self._integers([2, 0, 1], [0, 0, -1], [1, 2, 0]), axis=1),
            lambda: node("Add", x, node("ReduceSum", other, self._integers([0], [1], [-1]))),
            lambda: node(
                "Reshape",
                node("Softmax", node("Reshape", x, self._integers([3, -1], [-1, 1], [1, -1]))),
                node("Shape", x),
            ),
            lambda: node(
                "If",
                self._initializer(lambda: np.bool_(self.random.random() < 0.5)),
                then_branch=self._branch("Tanh", x),
                else_branch=self._branch("Neg", other),
            ),
        ]
        return self._choice(steps)()

    def other_values(self, names):
        return {name: np.asarray(self._draws[name]()) for name in names if self.random.random() < 0.6}

    def model(self):
        arrays = {name: np.asarray(each) for name, each in self.defaults.items()}
        types = {"x": (self.dtype, [None, 3])} | {
            name: (each.dtype, each.shape) for name, each in arrays.items()
        }
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (dtype, shape) in types.items()
        ]
        outputs = [ValueInfoProto(name=name) for name in self.values[1:]]
        initializers = [numpy_helper.from_array(each, name) for name, each in arrays.items()]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


class Comparison:
    def __init__(self, seed, dtype, executor, tmp_path):
        self.graph, self.executor = RandomGraph(seed, dtype), executor
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        (path := tmp_path / "random.onnx").write_bytes(self.graph.model().SerializeToString())
        self.session = onnxruntime.InferenceSession(path, options)
        # Every other seed has the model twice, so that its weights get suffixes.
        self.loads = [oarlock.onnx.load(path) for _ in range(1 + seed % 2)]
        self.program, _, self.fetches = self.loads[-1]
        hidden = static.nn.fc(static.nn.fc(oarlock.ones([1, 3]), 3), 3)
        oarlock.optimizer.SGD(0.1).minimize(hidden.sum())
        executor.run(static.default_startup_program())
        block = self.program.global_block()
        self.weights = {
            name: block.var(name) for name, each in self.graph.defaults.items() if self._is_weight(each)
        }

    def _is_weight(self, default):
        return default.dtype == self.graph.dtype and default.ndim > 0

    def inputs(self, rows):
        return {"x": self.graph.random.normal(size=(rows, 3)).astype(self.graph.dtype)}

    def check(self, feed, held=None):
        self.executor.run()
        results = self.executor.run(self.program, feed, self.graph.values[1:])
        for result, expected in zip(results, self.session.run(None, (held or {}) | feed), strict=True):
            np.testing.assert_allclose(result, expected, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("seed", range(30))
def test_defaults_and_weights_that_are_fed_or_set(executor, tmp_path, seed):
    both = Comparison(seed, "float32", executor, tmp_path)
    both.check(both.inputs(2))
    both.check(both.inputs(4) | both.graph.other_values(both.graph.defaults))
    held = both.graph.other_values(both.weights)
    for name, value in held.items():
        static.global_scope().find_var(both.weights[name].name).get_tensor().set(value)
    both.check(both.inputs(2), held)
    both.check(both.inputs(1) | both.graph.other_values(both.graph.defaults), held)


@pytest.mark.parametrize("seed", range(100, 130))
def test_a_training_step_follows_finite_differences(executor, tmp_path, seed):
    both = Comparison(seed, "float64", executor, tmp_path)
    feed, defaults = both.inputs(3), both.graph.defaults
    with static.program_guard(both.program, startup := static.Program()):
        offset = static.create_parameter(
            [1], "float64", default_initializer=oarlock.nn.initializer.Constant()
        )
        oarlock.optimizer.SGD(0.01).minimize(sum(each.sin().sum() for each in both.fetches) + offset)

    def loss(name, change):
        return sum(
            np.sin(each).sum() for each in both.session.run(None, feed | {name: defaults[name] + change})
        )

    executor.run(startup)
    executor.run(both.program, feed)
    for name, weight in both.weights.items():
        steps = 1e-6 * np.eye(defaults[name].size).reshape(-1, *defaults[name].shape)
        slopes = [(loss(name, step) - loss(name, -step)) / 2e-6 for step in steps]
        moved = (defaults[name] - np.array(weight.get_value())) / 0.01
        np.testing.assert_allclose(moved.ravel(), slopes, 1e-4, 1e-5, err_msg=name)
    both.program = both.program.clone(for_test=True)
    both.check(feed, {name: np.array(weight.get_value()) for name, weight in both.weights.items()})
