"""Teaches the digits 5 to 9 to a net that Paddle trained on 0 to 4, from its .pdparams file."""

import argparse
import os

import paddle
from paddle import nn, static
from pretrain import classifier, five_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pretrained", default=os.path.join(os.path.dirname(__file__), "pretrained"))
args = parser.parse_args()

paddle.enable_static()
image, label = static.data("image", [None, 64]), static.data("label", [None, 1], "int64")
model = classifier("high")
scores = model(image)
loss = nn.loss.CrossEntropyLoss()(scores, label)
metric = paddle.metric.Accuracy()
correct = metric.compute(scores, label)
schedule = paddle.optimizer.lr.LinearWarmup(0.02, warmup_steps=5, start_lr=0.002, end_lr=0.02)
paddle.optimizer.AdamW(
    schedule,
    parameters=model.parameters(),
    weight_decay=0.01,
    apply_decay_param_fun=lambda name: "bias" not in name,
    grad_clip=nn.ClipGradByGlobalNorm(1.0),
).minimize(loss)

exe = static.Executor(paddle.CPUPlace())
exe.run(static.default_startup_program())
state = static.load_program_state(args.pretrained)
backbone = {name: value for name, value in state.items() if name.startswith("backbone")}
print("loaded", *sorted(backbone))
static.set_program_state(static.default_main_program(), backbone)

feed = five_digits(5)
for step in range(1, 41):
    value, hits = exe.run(feed=feed, fetch_list=[loss, correct])
    schedule.step()
    metric.update(hits)
    if step % 10 == 0:
        print(f"step {step}: loss {value:.6f}, accuracy {metric.accumulate():.4f}")
        metric.reset()
