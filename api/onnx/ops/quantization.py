"""Quantized ops."""
