"""Programs, variables, op definitions and autodiff. Nothing here computes a tensor."""

import oarlock.graph.ops  # noqa: F401 (importing the op families defines them)
