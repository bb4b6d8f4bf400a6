"""Tensor parallelism: one scheduler, and a slice of every layer on each rank."""
