"""A full name reads that file, what is saved to a path comes back from it, and dates decide nothing."""

import os
import pickle
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import oarlock
from oarlock import fluid, inference, static
from oarlock.compat import mode
from oarlock.distributed import fleet
from oarlock.graph.files.container import read_file, write_file
from support.paddle_writers import record, write_pdmodel

X = np.ones((1, 1), "float32")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def as_script():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mode, "is_script", True)
        yield


@contextmanager
def weighing(value):
    """A program of its own that multiplies by the weight `w`, which tells the files apart."""
    with (
        static.program_guard(program := static.Program(), static.Program()),
        static.scope_guard(static.Scope()),
    ):
        x = static.data("x", [None, 1])
        y = x @ static.create_parameter([1, 1], "float32", "w")
        static.set_program_state(program, {"w": X * value})
        yield program, x, y


def save_state(path, value):
    with weighing(value) as (program, _, _):
        static.save(program, path)


def save_state_as_script(path, value):
    with as_script():
        save_state(path, value)


def save_variables(path, value):
    with weighing(value):
        fluid.io.save_params(static.Executor(), path)


def save_by_fleet(path, value):
    with weighing(value):
        fleet.save_persistables(static.Executor(), path)


def write_pickle(path, value):
    Path(path).write_bytes(pickle.dumps({"w": X * value}))


def write_variables(path, value):
    os.makedirs(path, exist_ok=True)
    Path(path, "w").write_bytes(record(X * value))


def state(path):
    with weighing(0) as (program, _, _):
        static.load(program, path)
        value = np.array(program.state_dict()["w"]).item()
    assert static.load_program_state(path)["w"].item() == value
    return value


def fluids_state(path):
    with weighing(0) as (program, _, _):
        fluid.io.load_persistables(static.Executor(), path)
        return np.array(program.state_dict()["w"]).item()


def save_model(path, value):
    with weighing(value) as (_, x, y):
        static.save_inference_model(path, x, y, static.Executor())


def save_fluid_model(path, value, *names):
    with weighing(value) as (_, _, y):
        fluid.io.save_inference_model(path, ["x"], y, static.Executor(), None, *names)


def save_fleet_model(path, value):
    with weighing(value) as (_, _, y):
        fleet.save_inference_model(static.Executor(), path, ["x"], [y])


def export(path, value):
    with weighing(value) as (_, x, y):
        oarlock.onnx.export(path, x, y)


def write_paddles_model(path, value):
    ops = [("matmul_v2", {"X": "x", "Y": "w"}, {"Out": "y"}, {})]
    Path(path).parent.mkdir(exist_ok=True)
    write_pdmodel(Path(path), {"x": ("float32", [-1, 1])}, {"w": X * value}, ops, ["y"])


def write_fluids_model(path, value, weights="w"):
    write_paddles_model(f"{path}/__model__", value)
    os.rename(f"{path}/__model__.pdiparams", f"{path}/{weights}")


def result(loaded):
    program, _, fetches = loaded
    return static.Executor(mode="reference").run(program, {"x": X}, fetches)[0].item()


def served(*paths):
    return inference.create_predictor(inference.Config(*paths)).run([X])[0].numpy().item()


def model(path):
    value = result(static.load_inference_model(path))
    assert served(path) == value
    return value


def fluids_model(path, *names):
    return result(fluid.io.load_inference_model(path, static.Executor(), *names))


def in_any_order_of_dates(*paths):
    for order in (paths, paths[::-1]):
        for seconds, path in enumerate(order):
            os.utime(path, (1e9 + seconds, 1e9 + seconds))
        yield


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_full_name_reads_its_checkpoint_and_a_prefix_of_two_is_an_error():
    save_state("m", 1)
    write_pickle("m.pdparams", 2)
    for _ in in_any_order_of_dates("m.oarlock-state", "m.pdparams"):
        assert (state("m.oarlock-state"), state("m.pdparams")) == (1, 2)
        with pytest.raises(ValueError, match=r"m\.oarlock-state, m\.pdparams"):
            state("m")


def test_paddles_name_stands_for_our_file_only_if_there_is_none_of_that_name():
    save_state("m", 1)
    assert [state(name) for name in ("m.pdparams", "m.pdopt", "m.pdmodel")] == [1, 1, 1]
    write_pickle("m.pdopt", 2)
    assert (state("m.pdopt"), state("m")) == (2, 1)


OLDER_STATES = {
    "m.pdparams": write_pickle,
    "m.oarlock-state": save_state,
    "m/": write_variables,
    "m/persistables.oarlock-state": save_state,
}


@pytest.mark.parametrize("older", OLDER_STATES)
@pytest.mark.parametrize("save", [save_state, save_state_as_script, save_variables, save_by_fleet])
def test_a_saved_checkpoint_comes_back(older, save):
    OLDER_STATES[older](older, 1)
    for value in (2, 3):
        save("m", value)
        assert state("m") == value
    if save in (save_variables, save_by_fleet):
        assert fluids_state("m") == 3
    replaced = {save_state: "m.oarlock-state", save_state_as_script: "m.pdparams", save_variables: "m/"}
    if older == "m/" and save is save_by_fleet:
        assert oarlock.load("m/w") == 1
    else:
        assert state(older) == (3 if older == replaced.get(save, "m/persistables.oarlock-state") else 1)


def test_saves_in_turn_each_come_back_also_from_a_copy(tmp_path_factory):
    for value, save in enumerate([save_state, save_state_as_script, save_variables, save_by_fleet] * 2):
        save("m", value)
        shutil.copytree(".", copy := tmp_path_factory.mktemp("copy") / "all", copy_function=shutil.copy)
        assert state(copy / "m") == value


@pytest.mark.parametrize("changed", ["m.pdparams", "m.pdopt"])
def test_a_superseded_checkpoint_that_is_written_again_could_be_meant_again(changed):
    write_pickle("m.pdparams", 1)
    save_state("m", 2)
    write_pickle(changed, 3)
    with pytest.raises(ValueError, match="several checkpoints"):
        state("m")


def test_a_file_with_the_prefixs_own_name():
    oarlock.save({"w": X}, "m")
    assert state("m") == 1
    save_state("m", 2)
    assert (state("m"), oarlock.load("m")["w"]) == (2, 1)
    Path("m").write_text("notes")
    assert state("m") == 2


@pytest.mark.parametrize("name", ["m.pdparams", "m.pdopt", "m.pdmodel", "m.pdema", "m.v1", "m.oarlock"])
@pytest.mark.parametrize("save", [save_state, save_state_as_script])
def test_a_checkpoint_comes_back_from_a_path_with_any_suffix(save, name):
    save_state("m", 7)
    for value in (1, 2):
        save(name, value)
        assert state(name) == value


@pytest.mark.parametrize("name", ["1abc.pdb", "heat.pde_solver.3", "m.pdiparams", "m.pdmodel", "m.pdema"])
@pytest.mark.parametrize("save", [save_state, save_state_as_script])
def test_a_checkpoint_replaces_no_file_that_it_was_not_asked_to(save, name):
    Path(name).write_text("the user's")
    write_pickle("m.pdparams", 1)
    before = contents()
    save(name, 2)
    assert before.items() < contents().items()
    assert (state(name), state("m")) == (2, 1)


def test_a_suffix_that_only_starts_like_paddles_is_not_one():
    oarlock.save({"w": X}, "1abc.pdb")
    assert safetensors.numpy.load_file("1abc.pdb")


@pytest.mark.parametrize("name", ["a.pdparams", "a.pdopt"])
def test_a_script_that_saves_to_a_checkpoints_full_name_gets_what_paddle_gives(name):
    with as_script():
        save_state("a", 1)
        with pytest.warns(UserWarning, match=r"still reads a\.pdparams"):
            save_state(name, 2)
        assert (state("a"), state(name), state(f"{name}.pdparams")) == (1, 1, 2)


@pytest.mark.parametrize(
    ("write", "name", "paths"),
    [
        (export, "d/m.onnx", ["d/m", "d", "d/"]),
        (write_paddles_model, "d/m.pdmodel", ["d/m", "d", "d/"]),
        (save_model, "d/m.oarlock", ["d/m", "d", "d/", "d/m.pdmodel", "d/m.pdiparams"]),
    ],
)
def test_a_models_parameters_load_into_a_built_program(write, name, paths):
    write(name, 2)
    assert {state(path) for path in (name, *paths)} == {2}
    save_state("d/m", 3)
    assert (state(name), state("d/m")) == (2, 3)


def test_the_parameters_of_two_models_are_not_chosen_between():
    export("m.onnx", 1)
    write_paddles_model("m.pdmodel", 2)
    with pytest.raises(ValueError, match=r"m\.onnx, m\.pdmodel"):
        state("m")


def test_a_models_ops_need_not_be_supported_for_its_parameters():
    ops = [("unheard_of", {"X": "x", "Y": "w"}, {"Out": "y"}, {})]
    write_pdmodel(Path("m.pdmodel"), {"x": ("float32", [-1, 1])}, {"w": X * 2}, ops, ["y"])
    assert state("m") == 2


def test_a_program_with_no_parameters_beside_it_stands_for_its_checkpoint():
    write_paddles_model("m.pdmodel", 1)
    write_pickle("m.pdparams", 2)
    with as_script():
        assert state("m.pdmodel") == 2
    os.remove("m.pdiparams")
    assert state("m.pdmodel") == 2


def test_weights_alone_keep_an_older_optimizers_file_but_are_not_paired_with_it():
    Path("m.pdopt").write_bytes(older := pickle.dumps({"moment": X}))
    save_state("m.pdparams", 1)
    assert Path("m.pdopt").read_bytes() == older
    assert list(static.load_program_state("m")) == ["w"]
    assert list(static.load_program_state("m.pdopt")) == ["moment"]


def test_files_that_a_load_does_not_need_do_not_stop_it():
    write_pickle("m.pdparams", 1)
    Path("m.pdopt").write_bytes(pickle.dumps({"sampler": range(3)}))
    with weighing(0) as (program, _, _):
        static.load(program, "m")
        assert np.array(program.state_dict()["w"]) == 1
    save_variables("folder", 2)
    oarlock.save({"epoch": 3}, "folder/progress")
    safetensors.numpy.save_file({"a": X, "b": X}, "folder/other.safetensors")
    Path("folder/blank").write_bytes(bytes(64))
    save_variables("folder/.snapshot", 3)
    assert list(static.load_program_state("folder")) == ["w"]
    save_variables("folder/earlier", 4)
    assert state("folder") == 2


@pytest.mark.parametrize(
    ("name", "write"), [("m.onnx", export), ("m.pdmodel", write_paddles_model), ("m/net.onnx", export)]
)
def test_a_full_name_reads_its_model_and_a_prefix_means_the_one_saved_to_it(name, write):
    save_model("m", 1)
    write(name, 2)
    for _ in in_any_order_of_dates("m.oarlock", name):
        assert (model("m.oarlock"), model(name)) == (1, 2)
        for load in (model, served):
            with pytest.raises(ValueError, match=rf"m\.oarlock, {name}"):
                load("m")
    before = contents()
    save_model("m", 3)
    assert (model("m"), model(name)) == (3, 2)
    assert [path.name for path, data in contents().items() if before[path] != data] == ["m.oarlock"]
    write(name, 4)
    with pytest.raises(ValueError, match="several models"):
        model("m")


def test_paddles_two_formats_are_two_models():
    write_paddles_model("m.pdmodel", 1)
    Path("m.json").write_text('{"base_code": {}}')
    for path in ("m", ".", "m.pdiparams"):
        with pytest.raises(ValueError, match=r"(?=.*m\.json).*m\.pdmodel"):
            model(path)


def test_other_files_beside_a_model_are_no_models():
    export("a/m.onnx", 1)
    Path("a/._m.onnx").write_bytes(b"\0\5\x16\7")
    Path("a/m.json").write_text('{"labels": []}')
    assert (model("a"), model("a/m")) == (1, 1)
    os.rename("a/m.onnx", "a/M.ONNX")
    assert (model("a"), model("a/M.ONNX")) == (1, 1)


def test_a_script_serves_what_it_saved_under_paddles_names():
    write_paddles_model("m.pdmodel", 1)
    names, before = ("m.pdmodel", "m.pdiparams"), contents()
    save_model("m", 2)
    with as_script():
        assert served(*names) == 1
        save_model("m", 3)
        assert served(*names) == served("m.json", "m.pdiparams") == model("m.pdmodel") == model("m") == 3
        assert (
            result(static.load_inference_model(".", model_filename=names[0], params_filename=names[1])) == 3
        )
        assert state("m.pdmodel") == state("m.pdiparams") == 3
        shutil.copy("m.pdiparams", "other.pdiparams")
        with pytest.raises(NotImplementedError, match="holds its parameters"):
            served("m.pdmodel", "other.pdiparams")
    assert served(*names) == 1 and before.items() < contents().items()
    write_paddles_model("m.pdmodel", 4)
    with as_script():
        assert served(*names) == 4


def as_release_0_1_saved(path):
    document, tensors = read_file(Path(path))
    write_file(Path(path), {key: document[key] for key in ("state", "program")}, tensors)


def test_a_script_does_not_choose_between_paddles_model_and_one_with_no_marks():
    save_model("m", 1)
    write_paddles_model("m.pdmodel", 2)
    with as_script():
        assert served("m.pdmodel", "m.pdiparams") == 2
        as_release_0_1_saved("m.oarlock")
        for load in (served, model, state):
            with pytest.raises(ValueError, match=r"m\.pdmodel could also mean m\.oarlock"):
                load("m.pdmodel")
        assert served("m.oarlock") == 1
    assert served("m.pdmodel") == 2


@pytest.mark.parametrize("save", [save_fluid_model, save_fleet_model])
def test_a_model_that_is_saved_to_paddles_folder_comes_back(save):
    write_fluids_model("d", 1)
    before = contents()
    assert model("d") == fluids_model("d") == 1
    save("d", 2)
    assert model("d") == fluids_model("d") == 2
    assert before.items() < contents().items()
    write_fluids_model("d", 3)
    with pytest.raises(ValueError, match=r"__model__, .*\.oarlock"):
        model("d")


def test_a_fluid_models_parameters_come_back_from_its_folder():
    write_fluids_model("d", 1)
    save_fluid_model("d", 2)
    assert fluids_state("d") == state("d") == 2
    save_variables("d", 3)
    assert (fluids_state("d"), fluids_model("d")) == (3, 3)


@pytest.mark.parametrize("names", [(None, None), ("net", None), (None, "params"), ("net", "params")])
@pytest.mark.parametrize("first", [0, 1])
def test_the_last_save_to_a_fluid_folder_gives_the_weights(names, first):
    def save_weights(value):
        with weighing(value):
            fluid.io.save_params(static.Executor(), "d", filename=names[1])

    saves = [lambda value: save_fluid_model("d", value, *names), save_weights]
    # A value comes again, so that a file is written with the very weights that were superseded.
    for count, value in enumerate([1, 2, 1, 2, 3], first):
        saves[count % 2](value)
        with weighing(0) as (program, _, _):
            fluid.io.load_params(static.Executor(), "d", filename=names[1])
            assert np.array(program.state_dict()["w"]) == value
        if count != 1 or not first:
            assert fluids_model("d", *names) == model("d") == value
        assert names[1] or state("d") == value
    saves[0](4), saves[1](5)
    assert model(f"d/{names[0] or '__model__'}.oarlock") == 4


def test_a_fluid_model_supersedes_only_the_files_of_its_own_weights():
    with weighing(1):
        static.create_global_var([1], 0, "float32", True, name="moment").set_value(X[0] * 7)
        fluid.io.save_persistables(static.Executor(), "d")
    save_fluid_model("d", 2)
    assert {name: each.item() for name, each in static.load_program_state("d").items()} == {
        "w": 2,
        "moment": 7,
    }


def test_variables_change_no_model_that_fluid_would_keep_apart_from_them():
    save_model("d/static", 1)
    save_fluid_model("d", 2, "net", "params")
    save_variables("d", 3)
    assert (model("d/static"), fluids_model("d", "net", "params"), fluids_state("d")) == (1, 2, 3)


def test_a_fluid_folder_with_no_marks_must_agree_with_itself():
    save_fluid_model("d", 1)
    as_release_0_1_saved("d/__model__.oarlock")
    write_variables("d", 1)
    assert fluids_model("d") == fluids_state("d") == 1
    write_variables("d", 2)
    for load in (fluids_model, fluids_state, state, served):
        with pytest.raises(ValueError, match=r"d/w and d/__model__\.oarlock have different values"):
            load("d")
    save_variables("d", 3)
    assert fluids_model("d") == fluids_state("d") == 3


def test_a_fluid_model_comes_back_under_its_two_names():
    write_fluids_model("d", 1, "params")
    names = ("__model__", "params")
    assert fluids_model("d", *names) == 1
    save_fluid_model("d", 2, *names)
    assert fluids_model("d", *names) == served("d/__model__", "d/params") == 2
    save_fluid_model("new", 3, *names)
    assert fluids_model("new", *names) == served("new/__model__", "new/params") == 3
    Path("new/params").write_bytes(record(X))
    assert fluids_model("new", *names) == 1


@pytest.mark.parametrize("filename", [None, "params"])
def test_weights_that_are_saved_over_paddles_still_fit_its_model(filename):
    write_fluids_model("d", 1, filename or "w")
    with weighing(2):
        fluid.io.save_params(static.Executor(), "d", filename=filename)
    assert fluids_model("d", None, filename) == 2
    path = Path("d", filename or "w")
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(ValueError, match="checksum"):
        fluids_model("d", None, filename)
