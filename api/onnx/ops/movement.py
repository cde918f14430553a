"""Ops that create, move and pick elements."""
