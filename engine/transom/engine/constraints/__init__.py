"""Holding replies to their grammars."""
