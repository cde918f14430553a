"""Paddle's pickled checkpoints, written without Paddle: loading them, and refusing all but plain data."""

import collections
import io
import os
import pickle
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.importing.paddle.pickles import read_pickle

NAME_TABLE = "StructuredToParameterName@@"
WEIGHTS = {"fc_0.w_0": np.arange(6, dtype="float32").reshape(3, 2), "fc_0.b_0": np.float32([0.5, -1])}
X = np.ones((1, 3), "float32")


class Call:
    """Pickles as a call of the function, and then as the setting of the state."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = (function, arguments, state)

    def __reduce__(self):
        return self.reduced


def raw_array(shape, dtype, data):
    function, arguments, _ = np.zeros(1).__reduce__()
    return Call(function, *arguments, state=(1, shape, dtype, False, data))


def write(path, value, protocol=4):
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def read(data):
    return read_pickle(io.BytesIO(data))


def held(name):
    return np.array(static.global_scope().find_var(name).get_tensor())


def linear(optimizer=None):
    y = static.nn.fc(static.data("x", [None, 3]), 2)
    if optimizer:
        optimizer.minimize(y.sum())
    static.Executor().run(static.default_startup_program())
    return static.default_main_program()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_reads_as_it_unpickles(protocol):
    shared = np.arange(3)
    arrays = [np.arange(6).astype(code).reshape(2, 3) for code in ("?", "i1", "u1", ">i4", "f2", ">f8", "c8")]
    arrays += [np.asfortranarray(arrays[3]), np.zeros((0, 2)), np.array(2.5), shared, shared]
    plain = {"é": [None, True, -(2**70), 1.5, b"\xff", b"", (), (1,), (1, 2, 3, 4)], 7: np.float32(2)}
    found = read(pickle.dumps((arrays, collections.OrderedDict(plain)), protocol))
    assert found[1] == plain
    for array, expected in zip(found[0], arrays, strict=True):
        np.testing.assert_array_equal(array, expected.astype(expected.dtype.newbyteorder("=")), strict=True)
        assert array.flags.c_contiguous and array.flags.writeable


def test_python_2s_pickles_are_read():
    data = (
        b"\x80\x02ccollections\nOrderedDict\n]](U\x01wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        b"K\x00\x85U\x01b\x87R(K\x01\x8a\x01\x02\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R"
        b"(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x08"
        + struct.pack("<2f", 1, -2)
        + b"tbea\x85R."
    )
    np.testing.assert_array_equal(read(data)["w"], np.float32([1, -2]), strict=True)


def test_tensors_as_paddle_save_nests_them():
    array = WEIGHTS["fc_0.b_0"]
    found = read(pickle.dumps([Call(tuple, ("name", array)), Call(eval, "data", {"data": array})]))
    np.testing.assert_array_equal(found, [array, array])


def test_nothing_that_a_file_names_is_called(tmp_path):
    marker = str(tmp_path / "made")
    for value, name in [
        (Call(os.mkdir, marker), r"\.mkdir"),
        (Call(eval, f"open({marker!r}, 'w')", {"data": X}), "builtins.eval"),
        (Call(open, marker, "w"), r"io\.open"),
        (collections.Counter("a"), "collections.Counter"),
        (np.array([Call(os.mkdir, marker)], object), "not Python objects"),
    ]:
        for protocol in (2, 4):
            with pytest.raises(ValueError, match=rf"cannot load .*bad\.pdparams: .*{name}"):
                oarlock.load(write(tmp_path / "bad.pdparams", {"w": value}, protocol))
    assert not os.path.exists(marker)


def _doubling(levels):
    value = [0]
    for _ in range(levels):
        value = [value] * 8
    return value


_BYTES = bytes(4000)
_FLAGGED = Call(np.dtype, "i8", False, True, state=(3, "<", None, None, None, -1, -1, 63))
REFUSED = {
    "not Python objects": np.array([1, None]),
    "not records": np.zeros(1, "i4,f4"),
    "fields, flags or sizes": raw_array((1,), _FLAGGED, bytes(8)),
    "needs 4,398,046,511,104 bytes": raw_array((2**20, 2**20), np.dtype("f4"), bytes(8)),
    "shape is not": raw_array((-1,), np.dtype("f4"), bytes(8)),
    "state is not": raw_array((1,), "O", bytes(8)),
    "more memory": [raw_array((1000,), np.dtype("f4"), _BYTES) for _ in range(1000)],
    "calls numpy.ndarray": Call(np.ndarray, (2**40,)),
    "calls builtins.bytes": Call(bytes, 2**40),
    "an unfinished array": Call(*np.zeros(1).__reduce__()[:1], np.ndarray, (2**40,), b"b"),
    "holds numpy.dtype": np.dtype,
    "many times over": _doubling(12),
    "keys must be": {(1, 2): 3},
    "EMPTY_SET": {1},
    "nest more than": b"\x80\x04)" + b"\x85" * 20_000 + b".",
    "1,099,511,627,776 more bytes": b"\x80\x04\x8e" + struct.pack("<Q", 2**40),
    "lacks an operand": b"\x80\x04Nr\xff\xff\xff\xffj\xfe\xff\xff\xff.",
    "left over": pickle.dumps({}) + b"N",
    "protocol 2 to 5": pickle.dumps({}, 0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_hostile_file_is_refused_in_little_memory(message):
    value = REFUSED[message]
    data = value if isinstance(value, bytes) else pickle.dumps(value)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:.*escape sequence:DeprecationWarning")
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_damaged_file_is_read_or_refused(protocol):
    original = pickle.dumps({**WEIGHTS, "more": [np.int64(1), {"a": (0.5, None)}]}, protocol)
    for size in range(len(original)):
        with pytest.raises(ValueError):
            read(original[:size])
    generator, refused = np.random.default_rng(protocol), 0
    for _ in range(1500):
        data = bytearray(original)
        for _ in range(generator.integers(1, 4)):
            at, source, length = generator.integers((len(data), len(original), 9))
            pieces = (generator.bytes(1), original[source : source + length], b"")
            data[at : at + generator.integers(2)] = pieces[generator.integers(3)]
        try:
            found = read(bytes(data))
        except ValueError:
            refused += 1
        else:
            np.testing.assert_equal(read(pickle.dumps(found)), found)
    assert 750 < refused < 1500


def test_a_bad_optimizer_file_leaves_the_scope_alone(tmp_path):
    program = linear(oarlock.optimizer.Momentum(0.1))
    before = held("fc_0.w_0")
    write(tmp_path / "run.pdparams", WEIGHTS)
    with pytest.raises(ValueError, match=r"no value for .*velocity_0.*var_list"):
        static.load(program, tmp_path / "run")
    (tmp_path / "run.pdopt").write_bytes(pickle.dumps(WEIGHTS)[:-9])
    with pytest.raises(ValueError, match=r"run\.pdopt: it is truncated"):
        static.load(program, tmp_path / "run")
    np.testing.assert_array_equal(held("fc_0.w_0"), before)


@pytest.mark.parametrize("through_a_dict", [False, True])
def test_adam_resumes_from_paddles_state(tmp_path, executor, through_a_dict):
    program, state = linear(oarlock.optimizer.Adam(1.0)), {"learning_rate_0": np.array(0.25, "float32")}
    for name, weight in WEIGHTS.items():
        # Both moments are one array in the file, and must not be so in the scope.
        state[f"{name}_moment1_0"] = state[f"{name}_moment2_0"] = np.full_like(weight, 0.5)
        state |= {f"{name}_beta{n}_pow_acc_0": np.float32([beta**4]) for n, beta in ((1, 0.9), (2, 0.999))}
    write(tmp_path / "run.pdparams", WEIGHTS, 2)
    write(tmp_path / "run.pdopt", state, 2)
    if through_a_dict:
        static.set_program_state(program, static.load_program_state(tmp_path / "run.pdparams"))
    else:
        static.load(program, tmp_path / "run", executor)
    executor.run(program, {"x": X})
    step = 0.25 * (0.55 / (1 - 0.9**4)) / np.sqrt(0.5005 / (1 - 0.999**4))
    np.testing.assert_allclose(held("fc_0.w_0"), WEIGHTS["fc_0.w_0"] - step, rtol=2e-5)


def test_an_optimizer_takes_a_dynamic_graph_optimizers_state(tmp_path):
    linear(adam := oarlock.optimizer.Adam(0.25))
    state = {f"{name}_moment{n}_0": weight * n for name, weight in WEIGHTS.items() for n in (1, 2)}
    state |= {f"{name}_beta{n}_pow_acc_0": np.float32([0.5]) for name in WEIGHTS for n in (1, 2)}
    write(tmp_path / "run.pdopt", state)
    adam.set_state_dict(oarlock.load(tmp_path / "run.pdopt"))
    assert adam.get_lr() == 0.25
    np.testing.assert_array_equal(held("fc_0.b_0_beta2_pow_acc_0"), np.array(0.5), strict=True)
    np.testing.assert_array_equal(held("fc_0.w_0_moment2_0"), WEIGHTS["fc_0.w_0"] * 2)


def test_a_layers_state_dict_fits_a_layer_and_a_program(tmp_path):
    layer, schedule = oarlock.nn.Linear(3, 2), oarlock.optimizer.lr.StepDecay(1.0, 2, 0.5)
    oarlock.optimizer.SGD(schedule).minimize(layer(static.data("x", [None, 3])).sum())
    program, (weight, bias) = static.default_main_program(), WEIGHTS.values()
    table = {"weight": "linear_0.w_0", "bias": "linear_0.b_0"}
    path = write(tmp_path / "net.pdparams", {"weight": weight, "bias": bias, NAME_TABLE: table})
    write(tmp_path / "net.pdopt", {"LR_Scheduler": {"last_epoch": 4, "last_lr": 0.25}, NAME_TABLE: {}})
    for load, rate in (
        (lambda: layer.set_state_dict(oarlock.load(path)), 1),
        (lambda: static.load(program, path, var_list=layer.parameters()), 1),
        (lambda: static.load(program, path), 0.25),
        (lambda: static.set_program_state(program, static.load_program_state(path)), 0.25),
    ):
        schedule.step(0)
        with static.scope_guard(static.Scope()):
            load()
            np.testing.assert_array_equal(held("linear_0.w_0"), weight)
        assert schedule() == rate
    assert list(oarlock.load(path)) == ["weight", "bias"]
    assert oarlock.load(path, keep_name_table=True)[NAME_TABLE] == table
    assert list(static.load_program_state(path, [layer.bias])) == ["linear_0.b_0"]


def test_missing_and_unused_names_are_reported(tmp_path):
    program, path = linear(), write(tmp_path / "a.pdparams", {"fc_0.w_0": WEIGHTS["fc_0.w_0"], "head": X})
    with pytest.warns(UserWarning) as caught:
        static.set_program_state(program, static.load_program_state(path))
    missing, unused = (str(each.message) for each in caught)
    assert ("missing" in missing, "'fc_0.b_0'" in missing, "unused" in unused, "'head'" in unused) == (
        True,
    ) * 4
    np.testing.assert_array_equal(held("fc_0.w_0"), WEIGHTS["fc_0.w_0"])
    with pytest.raises(ValueError, match="the dtypes differ"):
        static.load(program, write(path, {name: each.astype("f8") for name, each in WEIGHTS.items()}))
    with pytest.raises(ValueError, match="a list, not a state dict"):
        static.load(program, write(path, [X]))


def test_slices_are_joined_and_uint16_is_bfloat16(tmp_path):
    values = np.float32([[1.5, -2, 0.25], [3, 4, 5]]).astype(ml_dtypes.bfloat16)
    bits, entry = values.view("uint16").ravel(), {"OriginShape": (2, 3), "slices": ["w@@.0", "w@@.1"]}
    saved = {"w@@.0": bits[:4], "w@@.1": bits[4:], "UnpackBigParamInfor@@": {"w": entry}}
    state = static.load_program_state(write(tmp_path / "big.pdparams", saved, 2))
    assert list(state) == ["w"]
    np.testing.assert_array_equal(state["w"], values, strict=True)
    for slices in (["w@@.0"], ["w@@.1"] * 3, ["w@@.0", "other"]):
        entry["slices"] = slices
        with pytest.raises(ValueError, match="the slices of 'w'"):
            oarlock.load(write(tmp_path / "big.pdparams", saved, 2))


@pytest.mark.parametrize("name", ["net.pdparams", "net", "net.bin", "net.oarlock-state"])
def test_a_state_dict_is_saved_under_any_name(tmp_path, name):
    layer, path = oarlock.nn.Linear(3, 2), tmp_path / "new" / name
    with pytest.raises(RuntimeError, match="run the startup program"):
        oarlock.save(layer.state_dict(), path)
    static.Executor().run(static.default_startup_program())
    weight = held(layer.weight.name)
    oarlock.save(layer.state_dict(), path)
    assert (b"numpy" in path.read_bytes()) == (name == "net.pdparams")
    with static.scope_guard(static.Scope()):
        static.load(static.default_main_program(), path)
        np.testing.assert_array_equal(held(layer.weight.name), weight)
    oarlock.save({"net": layer.state_dict(), "epoch": 3, "history": [0.5, (X,)]}, path)
    with pytest.raises(TypeError, match="of type Linear"):
        oarlock.save(layer, path)
    found = oarlock.load(path)
    np.testing.assert_equal(
        found, {"net": {"weight": weight, "bias": np.zeros(2)}, "epoch": 3, "history": [0.5, (X,)]}
    )
    assert found["net"]["weight"].flags.writeable
