"""Programs, variables, op definitions and autodiff. Nothing here computes a tensor."""

# Importing these defines the built-in ops, and fills the hooks of the classes in `program.py`.
import oarlock.graph.cloning
import oarlock.graph.dump.of_program
import oarlock.graph.ops
import oarlock.graph.overloads
import oarlock.graph.printing  # noqa: F401
