"""Models that any number of ranks must train to the weights of one process on the whole batch."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import oarlock
from oarlock import distributed, nn, optimizer, static
from oarlock.distributed import fleet

BATCH, STEPS, ROWS = 12, 4, 50
F = nn.functional


@contextlib.contextmanager
def fresh():
    with (
        static.program_guard(static.Program(), static.Program()),
        static.scope_guard(static.Scope()),
        oarlock.utils.unique_name.guard(),
    ):
        yield


def strategy(**settings):
    made = fleet.DistributedStrategy()
    for name, value in settings.items():
        setattr(made, name, value)
    return made


def stored(variables):
    return {each.name: np.array(static.global_scope().find_var(each.name).get_tensor()) for each in variables}


def batch(step):
    generator = np.random.default_rng(step)
    return {
        "x": generator.normal(size=(BATCH, 16)),
        "y": generator.normal(size=(BATCH, 1)),
        "ids": generator.integers(ROWS // 2, size=(BATCH, 3)),
    }


def share(step, is_uneven=False):
    """Uneven shares change from step to step, and leave one rank with nothing."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    cuts = [0, 5][: ranks - 1] if is_uneven else ranks
    turn = (rank + step * is_uneven) % ranks
    inputs = static.default_main_program().global_block().vars
    return {
        name: np.split(array, cuts)[turn].astype(inputs[name].dtype)
        for name, array in batch(step).items()
        if name in inputs
    }


def linear():
    x, y = static.data("x", [None, 16], "float64"), static.data("y", [None, 1], "float64")
    return F.mse_loss(static.nn.fc(x, 1), y)


def layers(dtype="float32", width=8):
    x, y = static.data("x", [None, 16], dtype), static.data("y", [None, 1])
    hidden = static.nn.fc(static.nn.fc(x, width, activation="tanh"), width, activation="tanh")
    return F.mse_loss(static.nn.fc(hidden, 1).astype("float32"), y)


def convolution():
    x, y = static.data("x", [None, 16]), static.data("y", [None, 1])
    image = nn.Conv2D(4, 3, 2, padding=1)(x.reshape([-1, 4, 2, 2]))
    return F.mse_loss(static.nn.fc(image.tanh(), 1), y)


def embedding(device=None):
    """A sum, so that uneven shares add up to the whole batch."""
    ids, y = static.data("ids", [None, 3], "int64"), static.data("y", [None, 1])
    with static.device_guard(device):
        vectors = static.nn.embedding(ids, [ROWS, 4], is_sparse=True)
    return (static.nn.fc(vectors.sum(1), 1) - y).square().sum()


def normalized_and_dropped():
    """It normalizes a column of ones and gives the noise no weight, so any split trains alike."""
    loss = layers()
    ones = oarlock.ones_like(static.default_main_program().block(0).var("y"))
    return loss + nn.BatchNorm1D(1, weight_attr=False)(ones).mean() + 0 * F.dropout(ones).sum()


def in_two_halves(trainer, loss):
    trainer.apply_gradients([(each, slope.clip(-0.3, 0.2)) for each, slope in trainer.backward(loss)])


def accumulating(trainer, loss):
    """Every second step updates, in a branch."""
    steps = oarlock.increment(static.create_global_var([], 0, "int64", persistable=True))
    pairs = []
    for each, slope in trainer.backward(loss):
        total = static.create_global_var(each.shape, 0, each.dtype, persistable=True)
        pairs.append((each, oarlock.assign(total / 2 + slope, total)))
    static.nn.cond(steps % 2 == 0, lambda: trainer.apply_gradients(pairs) and None)


def random_features():
    x, y = static.data("x", [None, 16]), static.data("y", [None, 1])
    (layer := nn.Layer()).register_buffer("projection", oarlock.randn([16, 16]))
    return F.mse_loss(static.nn.fc((x @ layer.projection @ copy.deepcopy(layer).projection).tanh(), 1), y)


def overflowing():
    """In the steps that have the id 0, only the ranks with such a row overflow. The others must skip too."""
    ids = static.data("ids", [None, 3], "int64")
    return layers() / (ids[:, 0] != 0).all().astype("float32")


class Case(NamedTuple):
    model: Callable
    optimizer: Callable
    settings: dict = {}  # noqa: RUF012
    place: str = "cpu"
    mode: str = "compiled"
    tolerance: float = 2e-6
    append: Callable = lambda trainer, loss: trainer.minimize(loss)


SUMMED = {"gradient_scale_configs": {"scale_strategy": "sum"}}
UNFUSED = {"fuse_all_reduce_ops": False}
MERGED = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 2}}
sgd = functools.partial(optimizer.SGD, 0.1)
CASES = {
    "sgd_float64": Case(linear, sgd, tolerance=1e-14),
    "momentum_with_decay_and_global_clip": Case(
        layers,
        lambda: optimizer.Momentum(0.1, weight_decay=0.1, grad_clip=nn.ClipGradByGlobalNorm(0.2)),
        UNFUSED,
        mode="reference",
    ),
    "adam_with_large_and_packed_messages": Case(
        functools.partial(layers, width=192),
        lambda: optimizer.Adam(0.01, epsilon=1e-3),
        {"last_comm_group_size_MB": 0.01},
    ),
    "convolution_on_a_device": Case(
        convolution, lambda: optimizer.SGD(0.1, grad_clip=nn.ClipGradByValue(0.1)), UNFUSED, "simulated"
    ),
    "float16": Case(
        functools.partial(layers, "float16"), functools.partial(sgd, multi_precision=True), tolerance=2e-3
    ),
    "bfloat16": Case(functools.partial(layers, "bfloat16"), sgd, mode="reference", tolerance=2e-2),
    "mixed_precision": Case(
        overflowing,
        lambda: optimizer.Adam(0.01, epsilon=1e-2),
        {"amp": True, "amp_configs": {"init_loss_scaling": 256.0, "decr_every_n_nan_or_inf": 1}},
        "simulated",
        tolerance=1e-3,
    ),
    "merged_with_clipping": Case(
        layers, lambda: optimizer.Adam(0.01, epsilon=1e-3, grad_clip=nn.ClipGradByGlobalNorm(0.2)), MERGED
    ),
    "merged_lazy_adam_on_a_device_uneven": Case(
        embedding,
        lambda: optimizer.Adam(0.01, epsilon=1e-3, lazy_mode=True),
        MERGED | SUMMED,
        "simulated",
        "reference",
    ),
    "merged_in_mixed_precision": Case(
        normalized_and_dropped,
        sgd,
        MERGED | {"amp": True, "amp_configs": {"init_loss_scaling": 64.0}},
        mode="reference",
        tolerance=1e-3,
    ),
    "recomputed": Case(functools.partial(fleet.utils.recompute, layers), sgd, UNFUSED),
    "backward_then_apply": Case(layers, sgd, append=in_two_halves),
    "updates_in_a_branch": Case(linear, sgd, mode="reference", tolerance=1e-14, append=accumulating),
    "a_drawn_buffer": Case(random_features, sgd, mode="reference", tolerance=1e-5),
    "gradients_from_elsewhere": Case(
        layers, sgd, append=lambda trainer, loss: trainer.apply_gradients(static.append_backward(loss))
    ),
    "sparse_sgd": Case(lambda: embedding() / static.default_main_program().block(0).var("y").size, sgd),
    "sparse_lazy_adam_uneven": Case(
        embedding,
        lambda: optimizer.Adam(0.01, epsilon=1e-3, lazy_mode=True, grad_clip=nn.ClipGradByGlobalNorm(1.0)),
        SUMMED,
    ),
    "sparse_on_the_host_beside_a_device_uneven": Case(
        functools.partial(embedding, "cpu"), lambda: optimizer.SGD(0.01), SUMMED, "simulated"
    ),
    "sparse_adagrad_on_a_device_uneven": Case(
        embedding, lambda: optimizer.Adagrad(0.1, epsilon=1e-3), SUMMED, "simulated", "reference"
    ),
}


def trained(name, place=None):
    """The parameters before and after. Only rank 0 has the seed that a lone process has."""
    case = CASES[name]
    with fresh():
        fleet.init(is_collective=True)
        oarlock.seed(1 + distributed.get_rank())
        case.append(fleet.distributed_optimizer(case.optimizer(), strategy(**case.settings)), case.model())
        executor = static.Executor(place or case.place, case.mode)
        executor.run(static.default_startup_program())
        parameters = static.default_main_program().all_parameters()
        before = stored(parameters)
        for step in range(STEPS):
            executor.run(feed=share(step, name.endswith("uneven")))
        return before, stored(parameters)


def assert_as_on_the_whole_batch(name, results):
    """`results` are what `trained` gave on each rank."""
    first, expected = trained(name, "cpu")
    for before, after in results:
        np.testing.assert_equal(before, first)
        np.testing.assert_equal(after, results[0][1])
    for key, value in expected.items():
        assert not np.array_equal(value, first[key])
        wide = (each.astype("float64") for each in (results[0][1][key], value))
        np.testing.assert_allclose(*wide, rtol=0, atol=CASES[name].tolerance, err_msg=key)
