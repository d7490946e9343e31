"""Generation of preference pairs and document questions."""
