"""Training: datasets, objectives, the optimizer step, the training loop and memory planning."""
