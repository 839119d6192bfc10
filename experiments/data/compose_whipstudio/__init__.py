"""Composes broken PyTorch training scripts for the WhipStudio experiment, and checks each by running it."""
