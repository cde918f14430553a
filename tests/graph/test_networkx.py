"""Programs and plans as networkx graphs."""

import json
import subprocess
import sys

import networkx as nx
import pytest

import oarlock
from oarlock import static
from support.random_graphs import random_graph


def only(graph, **wanted):
    (node,) = (node for node, attributes in graph.nodes.items() if wanted.items() <= attributes.items())
    return node


def labels(graph, nodes):
    return {graph.nodes[node].get("op_type") or graph.nodes[node]["variable"] for node in nodes}


@pytest.fixture(params=["program", "plan"])
def graph_of(request):
    """The graph of the default program, or of its plan for these fetches."""

    def convert(*fetches):
        program = static.default_main_program()
        return (program if request.param == "program" else static.plan(program, "gpu", fetches)).to_networkx()

    return convert


def test_ops_and_tensors_carry_their_attributes(graph_of):
    x = static.data("x", [None, 8], "float32")
    with static.name_scope("head"):
        result = oarlock.transpose(x, [1, 0]).astype("float64")
    graph = graph_of(result)
    transpose, cast = only(graph, op_type="transpose"), only(graph, op_type="cast")
    node = graph.nodes[transpose]
    assert (node["kind"], node["shape"], node["name_scope"]) == ("op", "[8, x.0]", "head")
    assert json.loads(node["attributes"]) == {"perm": [1, 0]}
    assert node["source"].startswith(__file__)
    assert graph.nodes[cast]["dtype"] == "float64"
    edge = graph.edges[transpose, cast, 0]
    assert (edge["slot"], edge["shape"], edge["dtype"], edge.get("bytes")) == (
        "X",
        "[8, x.0]",
        "float32",
        None,
    )


def test_a_tensor_that_is_read_twice_has_two_edges(graph_of):
    y = oarlock.tanh(static.data("x", [2, 3], "float32"))
    graph = graph_of(y * y)
    edges = graph[only(graph, op_type="tanh")][only(graph, op_type="multiply")].values()
    assert [(edge["slot"], edge["bytes"]) for edge in edges] == [("X", 24), ("Y", 24)]


def test_a_reader_sees_the_write_before_it_with_that_writes_shape():
    total = oarlock.tanh(static.data("x", [None], "float32"))
    oarlock.exp(total)
    oarlock.assign(static.data("y", [None], "float32"), total)
    oarlock.abs(total)
    graph = static.default_main_program().to_networkx()
    for reader, ancestors, shape in [("exp", {"x", "tanh"}, "[x.0]"), ("abs", {"y", "assign"}, "[y.0]")]:
        node = only(graph, op_type=reader)
        assert labels(graph, nx.ancestors(graph, node)) == ancestors
        assert [each for _, _, each in graph.in_edges(node, data="shape")] == [shape]


def test_updating_state_makes_no_cycle(graph_of):
    weight = static.create_parameter([2], "float32", name="weight")
    oarlock.optimizer.SGD(0.1).minimize(oarlock.tanh(weight).sum())
    graph = graph_of()
    update = only(graph, writes_state=weight.name)
    assert nx.is_directed_acyclic_graph(graph)
    assert graph.nodes[update]["role"] == "optimize"
    assert graph.has_edge(only(graph, kind="state", variable=weight.name), update)


def test_a_loop_depends_on_its_body_and_on_a_first_value_that_the_body_ignores(graph_of):
    x, first = static.data("x", [2], "float32"), static.data("first", [2], "float32")
    _, last = static.nn.while_loop(
        lambda count, _: count < 3,
        lambda count, _: [count * 2 + 1, oarlock.exp(x)],
        [static.data("count", [], "int64"), first],
    )
    graph = graph_of(last)
    assert nx.is_directed_acyclic_graph(graph)
    assert {"x", "exp", "first", "count"} <= labels(graph, nx.ancestors(graph, only(graph, op_type="while")))
    assert "of while" in graph.nodes[only(graph, op_type="exp")]["block"]
    assert "block" not in graph.nodes[only(graph, op_type="while")]


def test_a_plan_has_places_transforms_and_fused_kernels():
    hidden = static.nn.fc(static.data("x", [None, 8], "float32"), 4, activation="relu")
    graph = static.plan(static.default_main_program(), "gpu", [hidden], {"x": (5, 8)}).to_networkx()
    matmul, add, relu = (graph.nodes[only(graph, op_type=name)] for name in ("matmul", "add", "relu"))
    assert matmul["step"] == add["step"] == relu["step"]
    assert matmul["kernel"] != add["kernel"] == relu["kernel"]
    upload = only(graph, transform="place", to="gpu:0")
    assert [graph.nodes[upload][name] for name in ("op_type", "from", "for")] == ["memcpy", "cpu", "matmul.X"]
    edges = [*graph.in_edges(upload, data=True), *graph.out_edges(upload, data=True)]
    assert [(edge["place"], edge["bytes"]) for _, _, edge in edges] == [("cpu", 160), ("gpu:0", 160)]
    assert graph.nodes[only(graph, kind="fetch")]["shape"] == "[5, 4]"


@pytest.mark.parametrize("seed", range(8))
def test_nodes_are_in_topological_order_and_survive_graphml(seed, tmp_path):
    made = random_graph(seed)
    for subject in (made.program, static.plan(made.program, "gpu", made.fetches)):
        graph = subject.to_networkx()
        position = {node: index for index, node in enumerate(graph)}
        assert all(position[source] < position[target] for source, target in graph.edges())
        nx.write_graphml(graph, tmp_path / "graph.graphml")
        read = nx.read_graphml(tmp_path / "graph.graphml", force_multigraph=True)
        assert (dict(read.nodes), dict(read.edges)) == (dict(graph.nodes), dict(graph.edges))


def test_running_and_printing_a_plan_do_not_import_networkx():
    script = """
import sys
from oarlock import static
y = static.data("x", [1], "float32") + 1
static.Executor("cpu").run(feed={"x": [1]}, fetch_list=[y])
str(static.plan(static.default_main_program(), "gpu", [y]))
print("networkx" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
