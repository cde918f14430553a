"""Reading Paddle's inference models and checkpoints without Paddle. `static` imports this on first use.

`pdmodel` and `pir` read the two formats into the same `nodes`, which `building` turns into a program with
the importers in `ops`. `checkpoints` reads what Paddle pickles, through `pickles`.
"""
