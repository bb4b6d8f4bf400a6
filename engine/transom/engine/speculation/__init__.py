"""Guessing tokens, so that one step can verify several. A guess never changes what is sampled."""
