"""Ops that read images at computed positions."""
