"""Model loading and text generation."""
