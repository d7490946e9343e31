"""Pretrained weights, checkpoints and their metadata on disk."""
