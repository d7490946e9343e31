"""Reduces and measures the hallucinations of Llama-family models. The Python API is `jaxsyn.api`."""

__version__ = "0.1.0"
