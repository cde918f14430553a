"""Imported ops have the names of their nodes, and exported nodes those of their layers."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import oarlock
from oarlock import nn, static
from oarlock.graph.layer_paths import format_path, layer_path


def floats(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [2])


def layers_in(path):
    """The layer and the path of each op, by its type."""
    program = oarlock.onnx.load(path, static.Executor(oarlock.CPUPlace()))[0]
    return {op.type: (op.layer, format_path(layer_path(op))) for each in program.blocks for op in each.ops}


@pytest.fixture
def imported(tmp_path):
    def run(*nodes, functions=()):
        inputs = [floats("x"), helper.make_tensor_value_info("flag", TensorProto.BOOL, [])]
        weight = numpy_helper.from_array(np.ones(2, "float32"), "scale_3.w_0")
        graph = helper.make_graph(nodes, "main", inputs, [floats("y")], [weight])
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, functions=functions), tmp_path / "m.onnx")
        return layers_in(tmp_path / "m.onnx")

    return run


@pytest.mark.parametrize(
    ("name", "layer", "path"),
    [
        ("/encoder/layer.0/attention/Mul", "/encoder/layer.0/attention/Mul", "encoder.layer.0.attention"),
        ("/layer1/layer1.0/conv/Mul", "/layer1/layer1.0/conv/Mul", "layer1.0.conv"),
        ("/Mul", "/Mul", ""),
        ("p2o.Mul.3", "p2o.Mul.3", "scale_3"),
        ("", "y", "scale_3"),
    ],
)
def test_an_op_has_the_name_of_its_node(imported, name, layer, path):
    assert imported(helper.make_node("Mul", ["x", "scale_3.w_0"], ["y"], name))["multiply"] == (layer, path)


def test_names_may_repeat(imported):
    found = imported(
        helper.make_node("Exp", ["x"], ["e"], "a/n"), helper.make_node("Sin", ["e"], ["y"], "a/n")
    )
    assert found["exp"] == found["sin"] == ("a/n", "a")


def test_the_modules_that_pytorch_lists_are_the_path(imported):
    node = helper.make_node("Exp", ["x"], ["y"], "node_exp")
    node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'blocks.2', 'blocks.2.act', 'exp']")
    assert imported(node)["exp"] == ("node_exp", "blocks.2.act")


def test_the_nodes_of_a_subgraph_lie_in_its_owner(imported):
    def branch(op_type, name):
        return helper.make_graph([helper.make_node(op_type, ["x"], ["r"], name)], "branch", [], [floats("r")])

    branches = {"then_branch": branch("Exp", "/head/a/Exp"), "else_branch": branch("Sin", "b/Sin")}
    found = imported(helper.make_node("If", ["flag"], ["y"], "/head/If", **branches))
    assert (found["exp"], found["sin"]) == (("/head/a/Exp", "head.a"), ("b/Sin", "head.b"))


def test_a_call_of_a_function_is_a_layer(imported):
    body = [helper.make_node("Exp", ["a"], ["b"], "Exp_0")]
    function = helper.make_function("own", "Block", ["a"], ["b"], body, [helper.make_opsetid("", 18)])
    call = helper.make_node("Block", ["x"], ["y"], "/blocks.1", domain="own")
    assert imported(call, functions=[function])["exp"] == ("Exp_0", "blocks.1")


def test_an_op_that_the_standard_defines_is_one_node(imported):
    found = imported(helper.make_node("MeanVarianceNormalization", ["x"], ["y"], "/norm/MVN", axes=[0]))
    assert found["sqrt"] == ("/norm/MVN", "norm")


def test_exported_nodes_are_named_after_their_layers(tmp_path):
    x = static.data("x", [2], "float32")
    result = oarlock.exp(nn.Sequential(("stack", nn.Sequential(nn.Sigmoid(), nn.Tanh())))(x))
    oarlock.onnx.export(tmp_path / "m", [x], [result])
    found = layers_in(tmp_path / "m.onnx")
    assert (found["tanh"], found["exp"]) == (("/stack.1/Tanh", "stack.1"), ("/Exp", ""))
