"""Loss scaling, and the steps that it skips."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import oarlock
from oarlock import amp, fluid, nn, optimizer, static
from oarlock.distributed import fleet
from support.ranks.cases import fresh, stored, strategy

F = nn.functional
SCALING = ("loss_scaling_0", "num_good_steps_0", "num_bad_steps_0")


def build(sparse=False):
    ids, factor = static.data("ids", [None], "int64"), static.data("factor", [])
    vectors = static.nn.embedding(ids, [20, 4], is_sparse=sparse)
    return (nn.BatchNorm1D(3)(nn.Linear(4, 3)(vectors * factor)).tanh() - 0.5).square().mean()


def feed(step, factor=1.0):
    return {"ids": np.random.default_rng(step).integers(20, size=6), "factor": np.float32(factor)}


def state():
    return stored(each for each in static.default_main_program().list_vars() if each.persistable)


def started(executor):
    oarlock.seed(1)
    executor.run(static.default_startup_program())
    return executor


OPTIMIZERS = {
    "sgd": lambda: optimizer.SGD(0.1),
    "momentum": lambda: optimizer.Momentum(0.1, weight_decay=0.1),
    "adamw": lambda: optimizer.AdamW(0.01, grad_clip=nn.ClipGradByGlobalNorm(0.1), amsgrad=True),
    "lazy_adam": lambda: optimizer.Adam(0.01, lazy_mode=True),
    "adagrad": lambda: optimizer.Adagrad(0.1),
    "lamb": lambda: optimizer.Lamb(0.01),
    "fluid_rmsprop": lambda: fluid.optimizer.RMSProp(0.01),
}


@pytest.mark.rotated
@pytest.mark.cuda_offline
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_that_overflows_is_as_if_it_had_not_run(executor, name, sparse):
    def trained(wrap, feeds):
        with fresh():
            wrap(OPTIMIZERS[name]()).minimize(build(sparse))
            started(executor)
            return [executor.run(feed=each) or state() for each in feeds]

    _, expected = trained(lambda each: each, [feed(0), feed(2)])
    found = trained(lambda each: static.amp.decorate(each, level="O0"), [feed(0), feed(1, np.inf), feed(2)])
    scaling = [[each.pop(name).item() for name in SCALING] for each in found]
    assert scaling == [[2**16, 1, 0], [2**15, 0, 0], [2**15, 1, 0]]
    assert_equal(found[1], found[0])
    for key, value in expected.items():
        assert_allclose(found[2][key], value, rtol=1e-5, atol=1e-7, err_msg=key)


def test_a_scale_that_overflows_float16_backs_off_until_steps_succeed(mode):
    trainer = static.amp.decorate(optimizer.Adam(0.01), init_loss_scaling=2**30, decr_ratio=2**-4)
    trainer.minimize(loss := build())
    executor = started(static.Executor("simulated", mode))
    first, changed = state(), []
    for step in range(6):
        value, scaled, gradient = executor.run(
            feed=feed(step), fetch_list=[loss, trainer.get_scaled_loss(), "linear_0.w_0@GRAD"]
        )
        changed.append({name for name, each in state().items() if not np.array_equal(each, first[name])})
        assert scaled == value * 2.0 ** (30 - 4 * sum(each == {SCALING[0]} for each in changed[:-1]))
    assert changed[0] == changed[1] == {SCALING[0]}
    assert {"linear_0.w_0", "batch_norm1d_0.w_1", "linear_0.w_0_beta1_pow_acc_0"} <= changed[-1]
    assert np.abs(gradient).max() < 10


@pytest.mark.parametrize(("scale", "survives"), [(1, False), (2**16, True)])
def test_scaling_saves_gradients_that_float16_would_flush_to_zero(scale, survives):
    w = static.create_parameter([2, 2], "float32", "w")
    trainer = static.amp.decorate(optimizer.SGD(), init_loss_scaling=scale, use_dynamic_loss_scaling=False)
    trainer.minimize((oarlock.ones([1, 2]) @ w).sum() * 2**-26)
    (gradient,) = started(static.Executor("simulated")).run(fetch_list=["w@GRAD"])
    assert_array_equal(gradient, np.full((2, 2), survives * 2**-26))


@pytest.mark.parametrize(
    ("first", "overflows", "expected"),
    [
        (8, "0001000110", [8, 8, 32, 32, 32, 32, 128, 128, 64, 64]),
        (8, "0010010101", [8] * 10),
        (1.5, "1111", [1.5, 1, 1, 1]),
        (2.0**127, "0000", [2.0**127] * 4),
    ],
)
def test_the_scale_follows_runs_of_good_and_bad_steps(executor, first, overflows, expected):
    trainer = static.amp.decorate(optimizer.SGD(), None, first, 3, 2, 4.0, 0.5)
    trainer.minimize((static.create_parameter([2], "float32") * static.data("x", [])).sum())
    started(executor)
    feeds = ({"x": np.float32(np.nan if each == "1" else 0.25)} for each in overflows)
    found = [executor.run(feed=each, fetch_list=[trainer.get_loss_scaling()])[0] for each in feeds]
    assert [each.item() for each in found] == expected


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["sgd", "lazy_adam"])
def test_a_step_is_one_segment_that_never_waits_and_touches_only_its_rows(target, name):
    vectors = static.nn.embedding(static.data("ids", [8], "int64"), [2**18, 4], is_sparse=True)
    static.amp.decorate(OPTIMIZERS[name]()).minimize(nn.BatchNorm1D(3)(nn.Linear(4, 3)(vectors)).mean())
    plan = static.plan(static.default_main_program(), target)
    flow, (segment,) = plan.flow, plan.segments
    assert not [each for each in flow.transforms if each.kind == "place" and each.var != "ids"]
    assert set(segment.updates) == set(flow.writes)
    assert not [node for node in flow.nodes if node.type == "where" and node.outputs[0].meta.size == 2**20]


def test_each_optimizer_of_a_program_skips_for_itself(executor):
    for name in "ab":
        w = static.create_parameter([1], "float32", name, default_initializer=nn.initializer.Constant(1))
        static.amp.decorate(optimizer.SGD(0.5)).minimize((w * static.data(f"x{name}", [])).sum())
    found = started(executor).run(None, {"xa": np.float32(1), "xb": np.float32(np.inf)}, ["a", "b"])
    assert_equal(found, [[0.5], [1]])


def test_accumulated_gradients_are_applied_in_a_branch(executor):
    w = static.create_parameter([1], "float32", "w", default_initializer=nn.initializer.Constant(1))
    trainer = static.amp.decorate(optimizer.Momentum(0.5, 0.0))
    ((_, gradient),) = trainer.backward((w * static.data("x", [])).sum())
    total = static.create_global_var([1], 0, "float32", persistable=True)
    oarlock.assign(total + gradient, total)

    def update():
        trainer.apply_gradients([(w, total)])
        oarlock.assign(oarlock.zeros([1]), total)

    static.nn.cond(static.data("updates", [], "bool"), update)
    started(executor)
    steps = [(1, False), (2, True), (np.inf, False), (1, True), (1, True)]
    found = [executor.run(None, {"x": np.float32(x), "updates": each}, [w])[0].item() for x, each in steps]
    assert found == [1, -0.5, -0.5, -0.5, -1]


@pytest.mark.parametrize("applies", [False, True])
def test_an_overflow_leaves_the_statistics_when_the_update_is_in_a_branch(executor, applies):
    trainer = static.amp.decorate(optimizer.SGD(0.1), init_loss_scaling=8)
    pairs = trainer.backward(build())

    def update():
        trainer.apply_gradients(pairs)

    static.nn.cond(static.data("applies", [], "bool"), update)
    started(executor)
    mean, found = "batch_norm1d_0.w_1", [state()]
    for step, factor in enumerate([1, np.inf, 1]):
        executor.run(feed=feed(step, factor) | {"applies": applies})
        found.append({name: each for name, each in state().items() if name not in SCALING})
    assert_equal(found[2], found[1])
    assert found[0][mean][0] != found[1][mean][0] != found[3][mean][0]
    assert np.isfinite(found[3][mean]).all()


def test_an_overflow_leaves_statistics_that_move_in_a_branch(executor):
    x = nn.Linear(3, 3)(static.data("x", [4, 3]))
    mean, variance = (static.create_global_var([3], 1, "float32", persistable=True) for _ in range(2))
    y = static.nn.cond(x.sum() != 0, lambda: F.batch_norm(x, mean, variance, training=True), lambda: x)
    static.amp.decorate(optimizer.SGD()).minimize(y.square().mean())
    found = started(executor).run(None, {"x": np.full((4, 3), np.inf, np.float32)}, [mean, variance])
    assert_array_equal(found, np.ones((2, 3)))


@pytest.mark.parametrize(("master_weight", "expected"), [(None, 1 - 2**-7), (False, 1)])
def test_a_16_bit_parameter_gets_a_master_weight(executor, master_weight, expected):
    w = static.create_parameter([1], "float16", "w", default_initializer=nn.initializer.Constant(1))
    trainer = static.amp.decorate(optimizer.SGD(2**-13), master_weight=master_weight, init_loss_scaling=8)
    trainer.minimize(w.sum())
    started(executor)
    assert [executor.run(fetch_list=[w])[0] for _ in range(64)][-1] == expected


@pytest.mark.parametrize("is_by_dicts", [False, True])
@pytest.mark.filterwarnings("ignore:missing from state_dict")
def test_resuming_continues_bit_for_bit(tmp_path, is_by_dicts):
    def trained(steps, before=lambda trainer: None, after=lambda trainer: None):
        with fresh():
            trainer = static.amp.decorate(optimizer.Adam(0.01), level="O2", incr_every_n_steps=2)
            trainer.minimize(build())
            executor = started(static.Executor("simulated"))
            before(trainer)
            for step in steps:
                executor.run(feed=feed(step))
            after(trainer)
            return state()

    saved, path = [], str(tmp_path / "checkpoint")

    def save(trainer):
        static.save(static.default_main_program(), path)
        saved.extend([static.default_main_program().state_dict("param"), trainer.state_dict()])

    def load(trainer):
        if is_by_dicts:
            static.default_main_program().set_state_dict(saved[0])
            trainer.set_state_dict(saved[1])
        else:
            static.load(static.default_main_program(), path)

    assert trained(range(3), after=save)[SCALING[0]] != 2**16
    assert_equal(trained(range(3, 7), before=load), trained(range(7)))


@pytest.mark.parametrize("way", ["checkpoint", "checkpoint.pdparams", "dict"])
@pytest.mark.parametrize("gains_scaling", [False, True])
def test_resuming_with_and_without_loss_scaling(tmp_path, way, gains_scaling):
    def trainer(is_scaled):
        made = static.amp.decorate(optimizer.Adam(0.01)) if is_scaled else optimizer.Adam(0.01)
        made.minimize(build())
        return made, started(static.Executor("cpu", "reference"))

    with fresh():
        first, executor = trainer(not gains_scaling)
        executor.run(feed=feed(0))
        saved, expected = first.state_dict(), state()
        static.save(static.default_main_program(), tmp_path / way)
    with fresh():
        second, executor = trainer(gains_scaling)
        if way == "dict":
            second.set_state_dict(saved)
        else:
            static.load(static.default_main_program(), tmp_path / way)
        found = state()
        for name in (saved if way == "dict" else expected).keys() - SCALING:
            assert_array_equal(found[name], expected[name], name)
        assert not gains_scaling or found[SCALING[0]] == 2**16
        executor.run(feed=feed(1))


@pytest.mark.parametrize("is_decorated", [False, True])
def test_a_grad_scaler(executor, is_decorated):
    w = static.create_parameter([1], "float32", "w", default_initializer=nn.initializer.Constant(1))
    scaler, trainer = amp.GradScaler(init_loss_scaling=16), optimizer.SGD(0.5)
    scaler.set_incr_every_n_steps(5)
    with amp.auto_cast():
        loss = (w * static.data("x", [])).sum()
    scaled = scaler.scale(loss)
    scaler.minimize(static.amp.decorate(trainer) if is_decorated else trainer, scaled / 2)
    started(executor)
    found = [executor.run(None, {"x": np.float32(x)}, [scaled, w]) for x in (1, np.inf, 1)]
    assert [[each.item() for each in step] for step in found] == [[16, 0.75], [np.inf, 0.75], [6, 0.5]]
    saved = scaler.state_dict()
    assert (saved["scale"], saved["incr_count"], saved["incr_every_n_steps"]) == ([8], 1, 5)
    started(executor)
    assert scaler.state_dict()["scale"] == [16]
    scaler.load_state_dict(saved)
    assert_equal(scaler.state_dict(), saved)
    with pytest.raises(RuntimeError, match="before calling scale"):
        scaler.set_incr_ratio(3)


def test_bfloat16_is_not_scaled():
    with amp.auto_cast(dtype="bfloat16"):
        loss = build()
    with pytest.warns(UserWarning, match="not scaled"):
        assert amp.GradScaler().scale(loss) is loss
    with pytest.warns(UserWarning, match="not scaled"):
        static.amp.decorate(optimizer.SGD(), use_bf16=True)
    (trainer := static.amp.decorate(optimizer.SGD(), dtype="bfloat16")).minimize(loss)
    assert trainer.get_scaled_loss() is loss is amp.GradScaler(enable=False).scale(loss)


def test_a_strategy_decorates_as_its_configs_say():
    def trained(wrap):
        with fresh():
            wrap(optimizer.SGD(0.1)).minimize(build())
            started(static.Executor("simulated")).run(feed=feed(0))
            return state()

    chosen = strategy(amp=True, amp_configs={"init_loss_scaling": 64.0, "use_pure_fp16": True})
    chosen.amp_configs = {"use_fp16_guard": False, "custom_black_list": ["tanh"]}
    fleet.init(is_collective=True)
    found = trained(lambda each: fleet.distributed_optimizer(each, chosen))
    lists = static.amp.CustomOpLists(custom_black_list=["tanh"])
    assert_equal(found, trained(lambda each: static.amp.decorate(each, lists, "O2", init_loss_scaling=64)))
    exact = trained(lambda each: each)["linear_0.w_0"]
    assert not np.array_equal(found["linear_0.w_0"], exact)
    assert_allclose(found["linear_0.w_0"], exact, atol=1e-3)
