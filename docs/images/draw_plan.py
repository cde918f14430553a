"""Prints the plan of the manual's example for a GPU, and draws it as plan.svg. It needs no GPU."""

from pathlib import Path

import oarlock
from oarlock import static

x = static.data("x", [None, 64], "float32")
with static.name_scope("encoder"):
    hidden = static.nn.fc(x, 32, activation="relu")
with static.device_guard("cpu"):
    squashed = oarlock.tanh(hidden)
score = (squashed + oarlock.full(oarlock.shape(hidden), 0.5)).sum()

plan = static.plan(static.default_main_program(), "gpu", fetch_list=[score])
print(plan)
static.dump(plan, Path(__file__).with_name("plan.svg"))
