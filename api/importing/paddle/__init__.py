"""Paddle's files, without Paddle: reading its inference models, and reading and writing its checkpoints.

`pdmodel` and `pir` read the two formats into the same `nodes`, which `building` turns into a program with
the importers in `ops`. `checkpoints` is for what Paddle pickles, which `pickles` reads, and `tensor_files`
for fluid's files of variables. Both put `notes` in what they write.
"""
