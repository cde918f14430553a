"""The passes over dataflow, which `pipeline.plan_block` runs in order."""
