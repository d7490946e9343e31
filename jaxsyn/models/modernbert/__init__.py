"""ModernBERT classifiers."""
