"""Numerical kernels for each backend."""
