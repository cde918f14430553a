"""Whole models, trained from the same weights under Paddle 3.3 and under Oarlock."""

import numpy as np

import oarlock
from support.parity import paddle

STEPS = 8
RANDOM = np.random.default_rng(0)
# Two batches of each, which take turns.
IMAGES, SEQUENCES = (
    RANDOM.normal(size=(2, *shape)).astype(np.float32) for shape in ((4, 2, 6, 6), (3, 5, 4))
)
LABELS, WORDS, PAIRS = (RANDOM.integers(7, size=(2, *shape)) for shape in ((4,), (3, 5), (6, 2)))


def losses(p, executor, build, batches):
    """`build(p, **inputs)` gives the layers, the loss, an optimizer, and its scheduler or None."""
    static, generator = p.static, np.random.default_rng(1)
    main, startup = static.Program(), static.Program()
    with static.scope_guard(static.Scope()):
        with static.program_guard(main, startup), p.utils.unique_name.guard():
            inputs = {
                name: static.data(name, [None, *array.shape[2:]], array.dtype.name)
                for name, array in batches.items()
            }
            layers, loss, optimizer, schedule = build(p, **inputs)
            optimizer.minimize(loss)
        executor.run(startup)
        for _, parameter in sorted(p.nn.LayerList(layers).named_parameters()):
            if not parameter.stop_gradient:
                values = generator.uniform(-0.6, 0.6, parameter.shape).astype(np.float32)
                static.global_scope().find_var(parameter.name).get_tensor().set(values, p.CPUPlace())
        curve = []
        for step in range(STEPS):
            feed = {name: array[step % len(array)] for name, array in batches.items()}
            curve += executor.run(main, feed, [loss])
            if schedule is not None:
                schedule.step()
        return curve


def assert_same_curve(executor, build, **batches):
    expected = losses(paddle, paddle.static.Executor(paddle.CPUPlace()), build, batches)
    assert expected[-2] < 0.95 * expected[0]
    np.testing.assert_allclose(losses(oarlock, executor, build, batches), expected, rtol=1e-4)


def test_a_convolutional_net_with_batch_norm(executor):
    def build(p, image, label):
        nn = p.nn
        network = nn.Sequential(
            *(nn.Conv2D(2, 4, 3, padding=1, bias_attr=False), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2)),
            *(nn.Conv2D(4, 4, 2, groups=2), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, 7)),
        )
        loss = nn.functional.cross_entropy(network(image), label)
        return [network], loss, p.optimizer.Momentum(0.1, weight_decay=0.01), None

    assert_same_curve(executor, build, image=IMAGES, label=LABELS)


def test_a_transformer_with_adamw_clipping_and_a_schedule(executor):
    def build(p, ids):
        nn, lr = p.nn, p.optimizer.lr
        layers = [nn.Embedding(7, 8), nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu"), nn.Linear(8, 7)]
        mask = p.triu(p.full([4, 4], -1e9, "float32"), 1)
        scores = layers[2](layers[1](layers[0](ids[:, :-1]), mask))
        schedule = lr.LinearWarmup(lr.CosineAnnealingDecay(0.05, STEPS), 2, 0.01, 0.05)
        optimizer = p.optimizer.AdamW(
            schedule,
            epsilon=1e-4,  # The keys' bias has a gradient of pure rounding, which Adam would blow up.
            weight_decay=0.2,
            apply_decay_param_fun=lambda name: ".w_" in name,
            grad_clip=nn.ClipGradByGlobalNorm(0.2),
        )
        return layers, nn.functional.cross_entropy(scores, ids[:, 1:]), optimizer, schedule

    assert_same_curve(executor, build, ids=WORDS)


def test_an_lstm(executor):
    def build(p, sequence, target):
        layers = [p.nn.LSTM(4, 4, num_layers=2), p.nn.Linear(4, 1)]
        loss = p.nn.functional.mse_loss(layers[1](layers[0](sequence)[0][:, -1]), target)
        return layers, loss, p.optimizer.RMSProp(0.02), None

    assert_same_curve(executor, build, sequence=SEQUENCES, target=SEQUENCES[:, :, -1, :1].copy())


def test_a_recommender_with_a_sparse_embedding(executor):
    def build(p, ids, clicked):
        # Paddle's own sparse Adam corrects its bias wrongly, so its dense one is the judge.
        layers = [p.nn.Embedding(9, 4, sparse=p is oarlock), p.nn.Linear(8, 1)]
        vectors = layers[0](ids)
        score = (vectors[:, 0] * vectors[:, 1]).sum(1) + layers[1](vectors.flatten(1))[:, 0]
        loss = p.nn.functional.binary_cross_entropy_with_logits(score, clicked)
        return layers, loss, p.optimizer.Adam(0.05, grad_clip=p.nn.ClipGradByNorm(0.1)), None

    assert_same_curve(executor, build, ids=PAIRS, clicked=(PAIRS.sum(2) % 2).astype(np.float32))
