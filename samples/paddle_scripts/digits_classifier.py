"""A convolutional classifier in the style of Paddle 2: a DataLoader, a schedule and a test clone.

Paddle 3 runs this with FLAGS_enable_pir_api=0.
"""

import argparse

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn, static
from paddle.io import DataLoader, Dataset
from sklearn.datasets import load_digits

rng = np.random.RandomState(0)


def drawn(*shape):
    """Weights from NumPy, since each framework has its own random numbers."""
    return paddle.ParamAttr(initializer=nn.initializer.Assign(rng.normal(0, 0.1, shape).astype("float32")))


class Digits(Dataset):
    def __init__(self, rows):
        digits = load_digits()
        self.images = (digits.images[rows, None] / 16).astype("float32")
        self.labels = digits.target[rows, None].astype("int64")

    def __getitem__(self, index):
        return self.images[index], self.labels[index]

    def __len__(self):
        return len(self.labels)


def main(args):
    paddle.enable_static()
    place = paddle.set_device(args.device)
    train_program, startup = static.Program(), static.Program()
    with static.program_guard(train_program, startup), paddle.utils.unique_name.guard():
        image = static.data("image", [None, 1, 8, 8], "float32")
        label = static.data("label", [None, 1], "int64")
        hidden = static.nn.conv2d(image, 8, 3, padding=1, param_attr=drawn(8, 1, 3, 3), bias_attr=False)
        hidden = F.avg_pool2d(static.nn.batch_norm(hidden, act="relu"), 2)
        scores = static.nn.fc(hidden, 10, weight_attr=drawn(128, 10))
        loss = F.cross_entropy(scores, label)
        accuracy = static.accuracy(F.softmax(scores), label)
        test_program = train_program.clone(for_test=True)
        schedule = paddle.optimizer.lr.StepDecay(0.05, step_size=1, gamma=0.5)
        decay = paddle.regularizer.L2Decay(1e-4)
        paddle.optimizer.Momentum(schedule, momentum=0.9, weight_decay=decay).minimize(loss)

    options = {"feed_list": [image, label], "places": place, "return_list": False}
    train_loader = DataLoader(Digits(slice(1500)), batch_size=64, drop_last=True, num_workers=2, **options)
    test_loader = DataLoader(Digits(slice(1500, None)), batch_size=99, **options)
    exe = static.Executor(place)
    exe.run(startup)
    compiled = static.CompiledProgram(train_program, build_strategy=static.BuildStrategy())

    for epoch in range(args.epochs):
        losses = [exe.run(compiled, feed=batch, fetch_list=[loss])[0] for batch in train_loader()]
        schedule.step()
        results = [exe.run(test_program, feed=batch, fetch_list=[loss, accuracy]) for batch in test_loader()]
        test_loss, correct = np.mean(results, axis=0)
        print(f"epoch {epoch}: loss {np.mean(losses):.6f}, test loss {test_loss:.6f}, accuracy {correct:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args())
