"""Speed and accuracy measurements, whose results are in docs/."""
