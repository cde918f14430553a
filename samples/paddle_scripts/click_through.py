"""A click-through model: a sparse embedding, a stream of examples and a running AUC.

Paddle 3 runs this with FLAGS_enable_pir_api=0.
"""

import numpy as np
import paddle
import paddle.nn.functional as F

SLOTS, IDS, DENSE, WIDTH = 4, 200, 3, 8
rng = np.random.RandomState(0)


def drawn(*shape):
    """Weights from NumPy, since each framework has its own random numbers."""
    values = rng.normal(0, 0.1, shape).astype("float32")
    return paddle.ParamAttr(initializer=paddle.nn.initializer.Assign(values))


class ClickLog(paddle.io.IterableDataset):
    """Made-up impressions, in which each id adds its own appeal to the odds of a click."""

    def __iter__(self):
        source = np.random.RandomState(1)
        appeal = source.normal(size=IDS)
        for _ in range(2048):
            ids, dense = source.randint(IDS, size=SLOTS), source.normal(size=DENSE)
            clicked = appeal[ids].sum() + dense[0] + source.logistic() > 0
            yield ids.astype("int64"), dense.astype("float32"), np.array([clicked], "int64")


class ClickModel(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = paddle.nn.Embedding(IDS, WIDTH, sparse=True, weight_attr=drawn(IDS, WIDTH))
        self.hidden = paddle.nn.Linear(SLOTS * WIDTH + DENSE, 16, drawn(SLOTS * WIDTH + DENSE, 16))
        self.output = paddle.nn.Linear(16, 2, drawn(16, 2))

    def forward(self, ids, dense):
        embedded = paddle.reshape(self.embedding(ids), [-1, SLOTS * WIDTH])
        return self.output(F.relu(self.hidden(paddle.concat([embedded, dense], axis=1))))


def main():
    paddle.enable_static()
    ids = paddle.static.data("ids", [None, SLOTS], "int64")
    dense = paddle.static.data("dense", [None, DENSE], "float32")
    label = paddle.static.data("label", [None, 1], "int64")
    scores = ClickModel()(ids, dense)
    cost = F.cross_entropy(scores, label)
    auc, _, counts = paddle.static.auc(F.softmax(scores), label, num_thresholds=2**12, slide_steps=20)
    paddle.optimizer.Adagrad(0.05, epsilon=1e-3).minimize(cost)

    place = paddle.set_device("cpu")
    exe = paddle.static.Executor(place)
    exe.run(paddle.static.default_startup_program())
    loader = paddle.io.DataLoader(ClickLog(), batch_size=128, places=place, drop_last=True)
    names = [each.name for each in (ids, dense, label)]

    for epoch in range(3):
        for count in counts:
            tensor = paddle.static.global_scope().find_var(count.name).get_tensor()
            tensor.set(np.zeros_like(np.array(tensor)), place)
        for batch in loader():
            cost_value, auc_value = exe.run(feed=dict(zip(names, batch, strict=True)), fetch_list=[cost, auc])
        print(f"epoch {epoch}: cost {cost_value.item():.6f}, auc {auc_value.item():.6f}")


if __name__ == "__main__":
    main()
