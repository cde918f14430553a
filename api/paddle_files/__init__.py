"""Reading Paddle's inference models without Paddle. `static.load_inference_model` imports this on first use.

`pdmodel` and `pir` read the two formats into the same `nodes`, which `building` turns into a program with
the importers in `ops`.
"""
