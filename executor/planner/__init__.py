"""From a program to a plan. Start at `pipeline.py`."""
