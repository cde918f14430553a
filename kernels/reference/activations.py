"""Activations that are one formula."""
