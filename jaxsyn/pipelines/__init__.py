"""Workflows that combine the lower layers according to the root configuration."""
