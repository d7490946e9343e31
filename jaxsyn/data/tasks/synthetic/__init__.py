"""Generated tasks whose replies are checked by exact rules. Their wording and facts are model-written."""
