"""Elementwise ops and products."""
