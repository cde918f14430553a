"""Programs, variables, op definitions and autodiff. Nothing here computes a tensor."""

# Importing these defines the built-in ops, and fills the hooks of `Variable` and `Program`.
import oarlock.graph.cloning
import oarlock.graph.dump.of_program
import oarlock.graph.ops
import oarlock.graph.overloads  # noqa: F401
