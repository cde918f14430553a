"""Checkpoints and models on disk: finding, reading and writing them. docs/saving.md describes the files.

`static.saving` and `fluid.io` have the public functions that are built on this package.
"""
