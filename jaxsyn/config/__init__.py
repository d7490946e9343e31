"""The schema of a training configuration, and its resolution from files and overrides."""
