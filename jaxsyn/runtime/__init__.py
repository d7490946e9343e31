"""Backend selection, process-wide settings, sharding and multi-host coordination."""
