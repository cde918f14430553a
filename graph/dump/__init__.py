"""Dumps of graphs. A program or a plan is first made a `Picture`, which each writer then renders."""
