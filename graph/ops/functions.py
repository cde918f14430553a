"""Elementwise functions beyond basic arithmetic."""
