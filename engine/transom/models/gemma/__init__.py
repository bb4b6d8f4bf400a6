"""Gemma 2, 3, 3n and 4, and what they share."""
