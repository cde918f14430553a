"""Running plans. Start at `executor.py`."""
