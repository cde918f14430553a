"""The passes over dataflow, which `planner.plan_block` runs in order."""
