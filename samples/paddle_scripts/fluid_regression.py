"""A linear regression in the style of Paddle 1: `fluid`, a reader, a feeder and an inference model.

Paddle 3 has no `fluid`, so it cannot run this.
"""

import argparse

import numpy as np
import paddle
import paddle.fluid as fluid

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--passes", type=int, default=5)
parser.add_argument("--output", default="output/regression")
args = parser.parse_args()

rng = np.random.RandomState(0)
features = rng.normal(size=(240, 6))
prices = features @ np.arange(1.0, 7.0) + 10 + rng.normal(scale=0.1, size=240)


def houses(start, stop):
    return lambda: zip(features[start:stop], prices[start:stop, None], strict=True)


paddle.enable_static()
x = fluid.layers.data(name="x", shape=[6], dtype="float32")
y = fluid.layers.data(name="y", shape=[1], dtype="float32")
zeros = fluid.ParamAttr(initializer=fluid.initializer.Constant(0.0))
estimate = fluid.layers.fc(input=x, size=1, act=None, param_attr=zeros)
cost = fluid.layers.mean(fluid.layers.square_error_cost(input=estimate, label=y))
test_program = fluid.default_main_program().clone(for_test=True)
fluid.optimizer.SGDOptimizer(learning_rate=0.05).minimize(cost)

place = fluid.CUDAPlace(0) if fluid.is_compiled_with_cuda() else fluid.CPUPlace()
exe = fluid.Executor(place)
exe.run(fluid.default_startup_program())
feeder = fluid.DataFeeder(feed_list=[x, y], place=place)
train_reader = paddle.batch(houses(0, 200), batch_size=20)
(test_batch,) = paddle.batch(houses(200, 240), batch_size=40)()

for pass_id in range(args.passes):
    for batch in train_reader():
        (train_cost,) = exe.run(fluid.default_main_program(), feed=feeder.feed(batch), fetch_list=[cost])
    (test_cost,) = exe.run(test_program, feed=feeder.feed(test_batch), fetch_list=[cost.name])
    print(f"pass {pass_id}: train cost {train_cost[0]:.6f}, test cost {test_cost[0]:.6f}")

fluid.io.save_inference_model(args.output, ["x"], [estimate], exe)
with fluid.scope_guard(fluid.core.Scope()):
    program, feed_names, targets = fluid.io.load_inference_model(args.output, exe)
    (estimates,) = exe.run(program, feed={feed_names[0]: features[-3:].astype("float32")}, fetch_list=targets)
print("estimates:", *(f"{value:.6f}" for value in estimates[:, 0]))
