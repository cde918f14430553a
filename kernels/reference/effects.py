"""Ops that call into Python."""
