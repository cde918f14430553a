"""Activations, norms and losses."""
