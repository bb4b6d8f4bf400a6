"""Checkpoint folders, quantised or not."""
