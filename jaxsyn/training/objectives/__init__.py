"""Training objectives: batch construction and losses."""
