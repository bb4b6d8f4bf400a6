"""Tensor operations, defined in `reference` and tuned in `cpu` and `cuda`. They know no request."""
