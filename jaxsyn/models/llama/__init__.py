"""The Llama model family."""
