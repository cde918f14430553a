"""Explaining a plan, as text, as a graph and in bytes of memory. A run needs none of this."""
