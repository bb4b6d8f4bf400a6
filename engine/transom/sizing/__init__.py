"""How memory is divided among weights, steps and the cache, for both `plan` and `serve`. It imports no torch."""
