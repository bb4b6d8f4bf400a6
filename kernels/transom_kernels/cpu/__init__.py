"""numba kernels. Weights and cache keep their type in memory; all arithmetic is float32."""
