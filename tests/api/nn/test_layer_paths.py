"""Every op knows its layer, and so does all that is derived from it."""

import copy
import gc
import weakref

import numpy as np
import pytest

import oarlock
from oarlock import nn, static
from oarlock.graph.layer_paths import common_path, format_path, layer_path, without_indices

X = np.linspace(-1, 2, 12, dtype="float32").reshape(3, 4)


class Holder(nn.Layer):
    """A layer with these attributes, whose `forward` is `body(self, x)`."""

    def __init__(self, body=None, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.body(self, x)


@pytest.fixture
def x():
    return static.data("x", [None, 4], "float32")


def ops(op_type=None, role=None, program=None):
    blocks = (program or static.default_main_program()).blocks
    found = (op for block in blocks for op in block.ops)
    return [op for op in found if op_type in (None, op.type) and role in (None, op.role)]


def layers(*arguments, **options):
    return [op.layer for op in ops(*arguments, **options)]


def two_layers():
    return nn.Sequential(("first", nn.Linear(4, 4)), ("act", nn.Tanh()), ("second", nn.Linear(4, 2)))


def test_the_paths_in_one_model_are_those_of_its_state_dict():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 3)
    model = Holder(lambda self, x: self.encoder(x), encoder=encoder)
    model(static.data("x", [2, 5, 4], "float32"))
    owners = {each.name: path.rpartition(".")[0] for path, each in model.state_dict().items()}
    read = [(op.layer, owners[name]) for op in ops() for name in op.input_arg_names if name in owners]
    assert len(read) == len(owners)
    assert all(found == owner for found, owner in read)
    assert "encoder.layers.2.linear1" in layers("matmul")


def test_containers_and_name_scopes_nest_in_the_order_of_entry(x):
    def body(self, x):
        with static.name_scope("inner"):
            return self.heads["a.b"](self.stack[1](x))

    model = Holder(
        body, stack=nn.LayerList([nn.ReLU(), nn.Tanh()]), heads=nn.LayerDict({"a.b": nn.Sigmoid()})
    )
    with static.name_scope("outer"):
        result = Holder(lambda self, x: self.part(x), part=model)(x)
    assert (result.op.layer, result.op.name_scope) == ("part.heads.a.b", "outer/inner")
    assert layer_path(result.op) == ("outer", "part", "inner", "heads", "a.b")
    assert layers("tanh") == ["part.stack.1"]
    assert oarlock.exp(result).op.layer == ""


def test_a_layer_that_is_called_outside_its_owner_has_the_same_path(x):
    model = Holder(lambda self, x: self.stack(x), stack=two_layers())
    model(x), model.forward(x), model.stack.act(x)
    assert layers("tanh") == ["stack.act"] * 3


def test_a_shared_layer_is_named_through_its_caller(x):
    shared = nn.Tanh()
    left, right = (Holder(lambda self, x: self.act(x), act=shared) for _ in range(2))
    Holder(lambda self, x: self.left(self.right(x)), left=left, right=right)(x)
    assert layers("tanh") == ["right.act", "left.act"]


def test_layers_that_are_no_attributes_have_their_full_names(x):
    hidden = [nn.Linear(4, 4)]
    inner = Holder(lambda self, x: self.stack[1:2](nn.Sigmoid()(hidden[0](x))), stack=two_layers())
    Holder(lambda self, x: self.inner(x), inner=inner)(x)
    assert layers("matmul") + layers("sigmoid") == ["inner.linear_0", "inner.sigmoid_0"]
    assert layers("tanh") == ["inner.stack.act"]


def test_a_second_model_puts_names_before_the_paths_of_both(x):
    with static.name_scope("real"):
        hidden = two_layers()(x)
    nn.Sigmoid()(hidden)
    assert layers("tanh") + layers("sigmoid") == ["act", "sigmoid_0"]
    two_layers()(x)
    assert layers("tanh") + layers("sigmoid") == ["sequential_0.act", "sequential_1.act", "sigmoid_0"]
    assert layer_path(ops("tanh")[0]) == ("real", "sequential_0", "act")


def test_paths_follow_changes_to_a_model(x):
    stack = nn.Sequential(nn.ReLU(), tanh := nn.Tanh())
    stack(x), stack.insert(0, nn.Sigmoid())(x)
    del stack[2]
    tanh(x)
    with static.program_guard(other := static.Program()):
        copy.deepcopy(stack)(static.data("x", [4], "float32"))
    assert layers("tanh") == ["1", "2", "tanh_0"]
    assert layers("relu", program=other) == ["1"]


def test_a_layer_may_refer_to_its_owner_and_does_not_keep_it_alive(x):
    model = two_layers()
    model.act.owner = model
    model(x)
    assert layers("matmul") == ["first", "second"]
    kept, dropped = model.first, weakref.ref(model)
    del model
    gc.collect()
    assert dropped() is None
    assert kept(x).op.layer == "linear_0"


def test_functions_that_make_parameters_are_layers_too(x):
    hidden = static.nn.layer_norm(static.nn.fc(x, 4, activation="relu"))
    static.nn.fc(hidden, 2, name="head")
    assert list(dict.fromkeys(layers())) == ["fc_0", "layer_norm_0", "head"]
    names = [each.name for each in static.default_main_program().all_parameters()]
    assert names == ["fc_0.w_0", "fc_0.b_0", "layer_norm_0.w_0", "layer_norm_0.b_0", "head.w_0", "head.b_0"]


def test_gradients_updates_and_clones_inherit_the_layer(x):
    loss = two_layers()(x).mean()
    oarlock.optimizer.SGD(grad_clip=nn.ClipGradByValue(1), weight_decay=0.1).minimize(loss)
    static.ExponentialMovingAverage().update()
    assert layers("matmul", "backward") == ["second", "second", "first"]
    for op_type in ("sgd", "less_than"):
        assert layers(op_type, "optimize") == ["first", "first", "second", "second"]
    assert layers("assign", "optimize")[-4:] == ["first", "first", "second", "second"]
    assert static.default_main_program().global_block().var("linear_1.w_0@GRAD").op.layer == "second"
    assert layers(program=static.default_main_program().clone()) == layers()


def test_a_loop_keeps_the_layers_of_its_body():
    model = Holder(
        lambda self, x: static.nn.while_loop(lambda x: x.sum() < 9, lambda x: [self.step(x)], [x])[0],
        step=nn.Linear(4, 4),
    )
    loss = Holder(lambda self, x: self.loop(x), loop=model)(static.data("x", [3, 4], "float32")).sum()
    oarlock.optimizer.SGD().minimize(loss)
    assert set(layers("matmul")) == set(layers("sgd")) == {"loop.step"}


def test_recurrent_cells_have_their_own_paths():
    model = nn.LSTM(4, 3, num_layers=2, direction="bidirect")
    oarlock.optimizer.SGD().minimize(model(static.data("x", [2, 5, 4], "float32"))[0].sum())
    assert (
        set(layers("matmul"))
        == set(layers("sgd"))
        == {f"{n}.cell_{way}" for n in "01" for way in ("fw", "bw")}
    )


def test_rewrites_and_transforms_inherit_the_layer(x):
    def gelu(_, x):
        return 0.5 * x * (1 + oarlock.erf(x / 2**0.5))

    def on_host(_, x):
        with static.device_guard("cpu"):
            return oarlock.tanh(x)

    result = nn.Sequential(("act", Holder(gelu)), ("host", Holder(on_host)))(x)
    plan = static.plan(static.default_main_program(), "gpu", fetch_list=[result])
    assert [node.layer for node in plan.flow.nodes] == ["act", "act", "host", "host"]
    assert plan.flow.rewrites == {"gelu": 1}
    with pytest.raises(RuntimeError, match=r"for tanh\.X in layer host, since"):
        static.plan(static.default_main_program(), "gpu", fetch_list=[result], strict=True)


def test_an_error_while_building_names_the_layer_and_leaves_it(x):
    with pytest.raises(ValueError, match="\n  in layer 1\n  op added at"):
        nn.Sequential(nn.Linear(4, 3), Holder(lambda _, hidden: hidden + x))(x)
    assert oarlock.exp(x).op.layer == ""


def test_an_error_while_running_names_the_layer(executor):
    result = nn.Sequential(("table", nn.Embedding(3, 2)))(static.data("ids", [None], "int64"))
    executor.run(static.default_startup_program())
    with pytest.raises(IndexError, match="\n  in layer table\n"):
        executor.run(feed={"ids": np.array([7])}, fetch_list=[result])


def test_the_first_nan_names_the_layer(place, x):
    result = nn.Sequential(nn.Tanh(), ("log", Holder(lambda _, x: oarlock.log(x))))(x)
    with pytest.raises(FloatingPointError, match="\n  in layer log\n"):
        static.Executor(place, check_nan_inf=True).run(feed={"x": X}, fetch_list=[result])


def test_a_saved_model_keeps_its_layers(x, tmp_path):
    with static.name_scope("a/b"):
        result = two_layers()(x)
    executor, path = static.Executor(oarlock.CPUPlace()), tmp_path / "model.oarlock"
    executor.run(static.default_startup_program())
    static.save_inference_model(path, [x], [result], executor)
    (tanh,) = ops("tanh", program=static.load_inference_model(path, executor)[0])
    assert (tanh.layer, tanh.name_scope, layer_path(tanh)) == ("act", "a/b", ("a", "b", "act"))


def test_paths_without_indices():
    def general(path):
        return format_path(without_indices(tuple(path.split("."))))

    assert general("layers.11.linear1") == general("layers.3.linear1") == "layers.*.linear1"
    assert general("block_3.conv2d") == "block_*.conv2d"


def test_the_common_path():
    assert common_path([("a", "b", "c"), ("a", "b"), ("a", "b", "d")]) == ("a", "b")
    assert common_path([("a", "b"), ("c", "b")]) == common_path([]) == ()
