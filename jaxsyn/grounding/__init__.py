"""Checks of whether a context supports a response. No module of this package imports JAX."""
