"""Prompts, conversations, row parsing, documents, tasks and sequence packing. No module imports JAX."""
