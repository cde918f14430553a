"""A device that any machine has, for finding needless copies and planning faults without a GPU."""
