"""Model families, their layers and their adapters."""
