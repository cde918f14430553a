"""The files that we write for Paddle. tests/peers/test_saving_parity.py gives them to Paddle itself."""

import collections
import functools
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest

import oarlock
from oarlock import fluid, nn, static
from oarlock.compat import mode
from oarlock.graph import dtypes
from oarlock.optimizer import lr

X = np.linspace(-1, 2, 12, dtype="float32").reshape(4, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def as_script(monkeypatch):
    monkeypatch.setattr(mode, "is_script", True)


def unpickled(path):
    return pickle.loads(Path(path).read_bytes())


def described(value):
    """Equal only for values of the same types and bits."""
    if isinstance(value, dict):
        return [(described(key), described(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [*map(described, value)]
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return type(value), repr(value)


def every_array(kinds=dtypes.ALL):
    return {
        f"{dtype}{list(shape)}": (np.arange(np.prod(shape, dtype=int)) * 1.5 + 1).reshape(shape).astype(dtype)
        for dtype in map(np.dtype, kinds)
        for shape in [(), (0, 2), (2, 300)]
    }


@pytest.mark.parametrize(
    "name", ["a.pdparams", "a.pdopt", "a.pdparam", "a.pdema", "a.pdstates", "A.PDTENSOR", "a.pdparams.tmp"]
)
def test_a_file_with_paddles_suffix_is_a_pickle(name):
    oarlock.save({"w": X}, name)
    assert described(unpickled(name)) == described(oarlock.load(name)) == described({"w": X})


def test_a_link_to_paddles_file_is_written_in_paddles_format():
    Path("latest").symlink_to("net.pdparams")
    oarlock.save([1], "latest")
    assert unpickled("net.pdparams") == [1]


def test_a_value_comes_back_as_it_was_saved():
    arrays = every_array([*dtypes.ALL, "uint16", "uint32", "complex64"])
    state = {"w_mean_square_0": X, "w_beta1_pow_acc_0": np.array(0.9), "learning_rate_0": np.array(0.1)}
    value = {
        "arrays": arrays,
        "scalars": [each[()] for each in arrays.values() if not each.ndim],
        "views": (X.T, X[::-2], X, X, np.arange(100_000.0).reshape(2, -1).T),
        "plain": [None, True, -(2**70), -0.0, float("nan"), "é", b"\xff", (), [], {}, ("name", X)],
        "keys": {3: 1, 0.5: 2, None: 3, np.int64(7): 4},
        "dtypes": [np.dtype("float32"), np.dtype(oarlock.bfloat16), np.dtype("uint16")],
        "optimizers": [(state,)],
        "numpy's generator": np.random.RandomState(0).get_state(),
    }
    oarlock.save(collections.OrderedDict(value), "all.pdstates")
    assert described(loaded := oarlock.load("all.pdstates")) == described(value)
    assert loaded["optimizers"][0][0]["learning_rate_0"].flags.writeable
    theirs = unpickled("all.pdstates")
    assert theirs["arrays"]["bfloat16[]"].dtype == np.uint16 and theirs["arrays"]["bfloat16[]"] == 0x3F80
    paddles = {"w_beta1_pow_acc_0": np.float32([0.9]), "learning_rate_0": np.array(0.1, "float32")}
    means = {"w_mean_square_0": X, "w_mean_grad_0": np.zeros_like(X)}
    assert described(theirs["optimizers"][0][0]) == described(means | paddles)


@pytest.mark.parametrize("name", ["a.pdparams", "a"])
def test_a_subclass_of_str_is_saved_as_a_string(name):
    class Name(str):
        pass

    oarlock.save({Name("key"): [Name("value")]}, name)
    assert described(oarlock.load(name)) == described({"key": ["value"]})


def test_what_could_not_be_loaded_is_not_saved():
    endless = []
    endless.append(endless)
    oarlock.save([1], "a.pdparams")
    for value in ({1}, range(3), np.array([None]), np.array(["a"]), {(1, 2): 3}, {"k" * 5000: 1}, endless):
        with pytest.raises(TypeError):
            oarlock.save({"value": value}, "a.pdparams")
    assert (os.listdir(), oarlock.load("a.pdparams")) == (["a.pdparams"], [1])


def hold(arrays):
    for name, array in arrays.items():
        static.default_main_program().global_block().create_var(
            name, array.shape, array.dtype, persistable=True
        )
    static.set_program_state(static.default_main_program(), arrays)


@pytest.mark.parametrize("name", ["a.pdparams", "learning_rate_0"])
def test_damage_never_changes_what_is_loaded(name):
    hold(saved := {"learning_rate_0": np.array(0.1)})
    if name == "a.pdparams":
        oarlock.save(saved, name)
    else:
        fluid.io.save_persistables(static.Executor(), ".")
    whole = Path(name).read_bytes()
    number = int.from_bytes(whole, "little")
    flipped = [(number ^ (1 << bit)).to_bytes(len(whole), "little") for bit in range(0, 8 * len(whole), 3)]
    intact, harmless = described(oarlock.load(name)), 0
    with open(name, "r+b", buffering=0) as file:
        for damaged in (*(whole[:length] for length in range(len(whole))), whole + b".", *flipped):
            file.seek(0)
            file.truncate(file.write(damaged))
            try:
                assert described(oarlock.load(name)) == intact
                harmless += 1
            except ValueError as error:
                assert name in str(error)
    # Only the bytes before the note are outside the checksums.
    assert harmless <= (0 if name == "a.pdparams" else 25 * 8 // 3)


@pytest.mark.parametrize("filename", [None, "all"])
def test_fluids_files_hold_every_dtype_and_need_no_protobuf(filename, monkeypatch):
    for name in ("oarlock.importing.paddle.parameters", "oarlock.importing.paddle.messages"):
        monkeypatch.setitem(sys.modules, name, None)
    hold(arrays := dict(sorted(every_array().items())))
    fluid.io.save_persistables(static.Executor(), "d", filename=filename)
    assert described(static.load_program_state(Path("d", filename or ""))) == described(arrays)


@contextmanager
def training(executor, is_scheduled):
    """Gives a function that takes steps, and returns their losses and every bit of the state."""
    with (
        static.program_guard(program := static.Program(), startup := static.Program()),
        static.scope_guard(static.Scope()),
        oarlock.utils.unique_name.guard(),
    ):
        layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1D(3), nn.Dropout(0.3))
        half = static.create_parameter([3], "bfloat16")
        loss = oarlock.square(layers(static.data("x", [None, 3])) - half.astype("float32")).mean()
        scheduler = lr.LinearWarmup(lr.StepDecay(0.1, 2, 0.5), 1, 0.01, 0.1)
        oarlock.optimizer.Adam(scheduler if is_scheduled else 0.1, multi_precision=True).minimize(loss)

        def steps(count):
            losses = []
            for _ in range(count):
                losses.append(executor.run(program, {"x": X}, [loss])[0])
                scheduler.step()
            return described([losses, {name: np.array(each) for name, each in program.state_dict().items()}])

        yield program, startup, steps


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_script_resumes_to_the_same_bits_from_copies_of_its_two_files(executor, as_script, is_scheduled):
    with training(executor, is_scheduled) as (program, startup, steps):
        executor.run(startup)
        steps(3)
        static.save(program, "out/m")
        unbroken = steps(3)
    assert sorted(os.listdir("out")) == ["m.pdopt", "m.pdparams"]
    for suffix in (".pdparams", ".pdopt"):
        shutil.copyfile(f"out/m{suffix}", f"best{suffix}")
    shutil.rmtree("out")
    with training(executor, is_scheduled) as (program, _, steps):
        static.load(program, "best")
        assert steps(3) == unbroken


@pytest.mark.parametrize("name", ["m.pdparams", "m.pdopt"])
def test_a_checkpoint_under_paddles_suffix_resumes_to_the_same_bits(name):
    with training(executor := static.Executor(mode="reference"), True) as (program, startup, steps):
        executor.run(startup)
        steps(2)
        static.save(program, name)
        unbroken = steps(2)
    assert unpickled("m.pdparams")["linear_0.w_0"].shape == (3, 3)
    with training(executor, True) as (program, _, steps):
        static.load(program, name)
        assert steps(2) == unbroken


def test_master_weights_stand_for_remainders_both_ways(as_script):
    with training(executor := static.Executor(mode="reference"), False) as (program, startup, steps):
        executor.run(startup)
        steps(2)
        static.save(program, "m")
        state = {name: np.array(each) for name, each in program.state_dict().items()}
    (name,) = (name for name, each in state.items() if each.dtype == oarlock.bfloat16)
    assert state[f"{name}_remainder_0"].any()
    weights, theirs = unpickled("m.pdparams"), unpickled("m.pdopt")
    master = theirs.pop(f"{name}_fp32_master_0")
    np.testing.assert_array_equal(master, state[name].astype("float64") + state[f"{name}_remainder_0"])
    # As Paddle's static and dynamic optimizers write them, with no note.
    Path("m.pdparams").write_bytes(pickle.dumps(weights))
    for masters in ({f"{name}_fp32_master_0": master}, {"master_weights": {name: master}}):
        Path("m.pdopt").write_bytes(pickle.dumps(theirs | masters))
        with training(executor, False) as (program, _, _):
            static.load(program, "m")
            for key in (f"{name}_remainder_0", f"{name}_moment1_0"):
                np.testing.assert_array_equal(program.state_dict()[key], state[key])


def test_rmsprop_takes_paddles_state_with_the_mean_that_it_does_not_use():
    (optimizer := oarlock.optimizer.RMSProp(0.1)).minimize(static.create_parameter([3], "float32", "w").sum())
    static.Executor().run(static.default_startup_program())
    optimizer.set_state_dict({f"w_{name}_0": X[3] for name in ("momentum", "mean_square", "mean_grad")})
    np.testing.assert_array_equal(optimizer.state_dict()["w_mean_square_0"], X[3])


def test_a_loaded_models_weights_are_saved_and_loaded_as_its_own(as_script):
    y = (x := static.data("x", [None, 3])) @ static.create_parameter([3], "float32", "w")
    static.set_program_state(main := static.default_main_program(), {"w": X[0]})
    static.save_inference_model("model", x, y, executor := static.Executor())
    program, _, _ = static.load_inference_model("model")
    (weight,) = program.all_parameters()
    weight.set_value(X[1])
    static.save(program, "m")
    oarlock.save({weight.name: weight}, "dict")
    fluid.io.save_params(executor, "folder", program)
    for path in ("m", "dict", "folder"):
        weight.set_value(X[2])
        static.load(program, path)
        np.testing.assert_array_equal([weight.get_value(), main.state_dict()["w"]], [X[1], X[0]])


def test_paddles_files_have_a_loaded_models_own_names(as_script):
    y = (x := static.data("x", [None, 3])) @ static.create_parameter([3], "float32", "w")
    static.set_program_state(built := static.default_main_program(), {"w": X[0]})
    static.save_inference_model("model", x, y, executor := static.Executor(mode="reference"))

    def loaded():
        program, _, (result,) = static.load_inference_model("model")
        with static.program_guard(program, startup := static.Program()), oarlock.utils.unique_name.guard():
            (optimizer := oarlock.optimizer.Momentum(1.0)).minimize(result.sum())
        executor.run(startup)
        return program, optimizer, result

    tuned, optimizer, result = loaded()
    assert tuned.all_parameters()[0].name == "w@1"
    executor.run(tuned, {"x": X})
    for path in ("pair", "own.oarlock-state"):
        static.save(tuned, path)
    oarlock.save(tuned.state_dict(), "dict")
    oarlock.save({"optimizer": optimizer.state_dict()}, "nested")
    fluid.io.save_persistables(executor, "folder", tuned)
    fluid.io.save_persistables(executor, ".", tuned, "all")
    names = {"w", "w_velocity_0", "learning_rate_0"}
    assert {*unpickled("pair.pdparams"), *unpickled("pair.pdopt")} == {*unpickled("dict")} == names
    assert (
        {*os.listdir("folder")} == {*oarlock.load("all")} == {"w", *unpickled("nested")["optimizer"]} == names
    )
    optimizer.set_state_dict(oarlock.load("nested")["optimizer"])

    loads = [
        *(
            functools.partial(static.load, model_path=each)
            for each in ("pair", "own", "dict", "folder", "all")
        ),
        lambda program: fluid.io.load_persistables(executor, "folder", program),
        lambda program: fluid.io.load_persistables(executor, ".", program, "all"),
    ]
    for load in loads:
        static.set_program_state(built, {"w": X[1]})
        for program in (built, again := loaded()[0]):
            load(program)
            np.testing.assert_allclose(program.all_parameters()[0].get_value(), X[0] - X.sum(0), 1e-6)
        (velocity,) = (each for name, each in again.state_dict().items() if "velocity" in name)
        np.testing.assert_allclose(velocity, X.sum(0), 1e-6)

    fluid.io.save_inference_model("folder", ["x"], result, executor, tuned)
    tuned.all_parameters()[0].set_value(X[3])
    fluid.io.save_params(executor, "folder", tuned)
    program, _, _ = fluid.io.load_inference_model("folder", executor)
    np.testing.assert_array_equal(program.all_parameters()[0].get_value(), X[3])


def test_a_suffix_in_a_built_variables_name_is_part_of_it():
    oarlock.save({"layer@2": X[0]}, "m.pdparams")
    static.create_parameter([3], "float32", "layer@1")
    with pytest.raises(ValueError, match="no value for 'layer@1'"):
        static.load(static.default_main_program(), "m")


def test_a_recurrent_layers_joined_weight_is_for_paddle_alone(as_script):
    layer = nn.GRU(2, 3, 2)
    static.Executor(mode="reference").run(static.default_startup_program())
    static.save(static.default_main_program().clone(for_test=True), "m")
    theirs, ours = unpickled("m.pdparams"), oarlock.load("m.pdparams")
    parts = [f"gru_cell_{cell}.{kind}_{index}" for kind in "wb" for cell in (0, 1) for index in (0, 1)]
    np.testing.assert_array_equal(theirs["gru_0.w_0"], np.concatenate([ours[each].ravel() for each in parts]))
    assert theirs["dropout_state__non_persistable"].shape == (0,)
    assert {*ours} == {each.name for each in layer.parameters()}


def warmed(inner):
    return lr.LinearWarmup(inner, 1, 0.0, 0.1)


@pytest.mark.parametrize("is_script", [False, True])
@pytest.mark.parametrize("wrap", [lambda inner: inner, warmed], ids=["alone", "in a warm-up"])
def test_a_scheduler_takes_only_the_state_of_its_like(wrap, is_script, monkeypatch):
    def program_with(scheduler):
        program, startup = static.Program(), static.Program()
        with static.program_guard(program, startup), oarlock.utils.unique_name.guard():
            oarlock.optimizer.SGD(scheduler).minimize(static.create_parameter([1], "float32", "w").sum())
        static.Executor(mode="reference").run(startup)
        return program

    def epoch_after_loading(inner):
        static.load(program_with(scheduler := wrap(inner)), "m")
        return scheduler.last_epoch

    monkeypatch.setattr(mode, "is_script", is_script)
    (saved := wrap(lr.ExponentialDecay(0.1, 0.5))).step(3)
    static.save(program_with(saved), "m")
    assert epoch_after_loading(lr.ExponentialDecay(0.1, 0.5)) == 3
    with pytest.warns(UserWarning, match="StepDecay.* is left as it is.*ExponentialDecay"):
        assert epoch_after_loading(lr.StepDecay(0.01, 100)) == 0
    with pytest.warns(UserWarning, match="other settings") if is_script else nullcontext():
        assert epoch_after_loading(lr.ExponentialDecay(0.01, 0.5)) == (0 if is_script else 3)


@pytest.mark.parametrize("epochs", [1, 2, 3])
@pytest.mark.parametrize("catches_up", [False, True])
@pytest.mark.parametrize("steps_first", [False, True])
def test_a_script_that_steps_its_scheduler_up_again_gets_the_same_rates(
    as_script, steps_first, catches_up, epochs
):
    def script(start, end):
        program, startup, executor = static.Program(), static.Program(), static.Executor(mode="reference")
        with static.program_guard(program, startup), oarlock.utils.unique_name.guard():
            scheduler = lr.ExponentialDecay(1.0, 0.5)
            oarlock.optimizer.SGD(scheduler).minimize(static.create_parameter([1], "float32", "w").sum())
        executor.run(startup)
        if start:
            static.load(program, "m")
        for _ in range(start * catches_up):
            scheduler.step()
        for epoch in range(start, end):
            if steps_first:
                scheduler.step()
            assert executor.run(program, fetch_list=["learning_rate_0"]) == [0.5 ** (epoch + steps_first)]
            if not steps_first:
                scheduler.step()
        static.save(program, "m")

    script(0, epochs)
    script(epochs, epochs + 3)


def test_files_of_two_saves_are_not_paired(as_script):
    with training(executor := static.Executor(mode="reference"), True) as (program, startup, steps):
        executor.run(startup)
        static.save(program, "old")
        steps(1)
        static.save(program, "new")
        shutil.copy("new.pdparams", "old.pdparams")
        before = steps(1) and steps(0)
        with pytest.raises(ValueError, match=r"old\.pdparams with old\.pdopt, since they are from different"):
            static.load(program, "old")
        assert steps(0) == before
        static.load(program, "old", var_list=program.all_parameters())
        weights = {name: np.array(each) for name, each in program.state_dict("param").items()}
    np.testing.assert_equal(weights, oarlock.load("new.pdparams"))
    with pytest.warns(UserWarning, match=r"only old\.pdparams is loaded"):
        alone = static.load_program_state("old")
    del alone["@random_state"]
    np.testing.assert_equal(alone, weights)


def test_a_schedulers_state_with_no_name_is_not_dropped_when_it_fits_several():
    weights = [static.create_parameter([1], "float32", name) for name in "ab"]
    for weight in weights:
        oarlock.optimizer.SGD(lr.StepDecay(1.0, 2), [weight]).minimize(weight.sum())
    oarlock.save({name: X[0, :1] for name in "ab"}, "m.pdparams")
    oarlock.save({"LR_Scheduler": {"last_epoch": 4, "last_lr": 0.25}}, "m.pdopt")
    with pytest.raises(ValueError, match="any of the program's 2 schedulers"):
        static.load(static.default_main_program(), "m")


def test_a_script_and_its_children_leave_paddles_files():
    Path("train.py").write_text("""
import multiprocessing, paddle

def save(name):
    with paddle.static.program_guard(main := paddle.static.Program(), startup := paddle.static.Program()):
        paddle.static.create_parameter([2], "float32", name)
    paddle.static.Executor(mode="reference").run(startup)
    paddle.fluid.save(main, f"out/{name}")
    paddle.save({"epoch": 3}, f"out/{name}.states")

if __name__ == "__main__":
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.apply(save, [method])
    save("main")
""")
    subprocess.run([sys.executable, "-m", "oarlock", "script", "train.py"], check=True, timeout=120)
    assert len(os.listdir("out")) == 12
    for name in ("fork", "spawn", "forkserver", "main"):
        found = [list(unpickled(f"out/{name}{suffix}")) for suffix in (".pdparams", ".pdopt", ".states")]
        assert found == [[name], [], ["epoch"]]


class Halving(oarlock.regularizer.L2Decay):
    def __call__(self, param, grad, block=None):
        return param / 2


def test_a_saved_model_keeps_its_regularizers_and_what_is_not_clipped(executor):
    attributes = {
        "l1": dict(regularizer=fluid.regularizer.L1Decay(0.25)),
        "l2": dict(regularizer=oarlock.regularizer.L2Decay(0.25), need_clip=False),
        "own": dict(regularizer=Halving()),
        "plain": {},
    }
    weights = [
        static.create_parameter(
            [1], "float32", attr=oarlock.ParamAttr(name, nn.initializer.Constant(4), **each)
        )
        for name, each in attributes.items()
    ]
    total = oarlock.add_n(weights) * (x := static.data("x", [1]))
    executor.run(static.default_startup_program())
    static.save_inference_model("first", x, total, executor)
    program, _, fetches = static.load_inference_model("first")
    static.save_inference_model("second", program.global_block().var("x"), fetches, executor, program=program)

    def trained(regularizer=None):
        program, _, (result,) = static.load_inference_model("second")
        if regularizer is not None:
            program.all_parameters()[2].regularizer = regularizer
        with static.program_guard(program, startup := static.Program()):
            oarlock.optimizer.SGD(1.0, grad_clip=nn.ClipGradByValue(1.0)).minimize(result.sum())
        executor.run(startup)
        executor.run(program, {"x": np.float32([10])})
        return [np.array(each.get_value()).item() for each in program.all_parameters()]

    assert trained(Halving()) == [4 - 1 - 0.25, 4 - 10 - 1, 4 - 1 - 2, 4 - 1]
    with pytest.raises(ValueError, match="regularizer of class Halving"):
        trained()
