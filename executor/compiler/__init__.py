"""Compiled segments: lowering to loops, fusion, the memory plan, and binding."""
