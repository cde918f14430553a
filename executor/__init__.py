"""The planner, the scope and the executor."""
