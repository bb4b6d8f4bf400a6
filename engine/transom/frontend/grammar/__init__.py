"""Building a grammar from what a caller sent, and trying it. This runs in a worker."""
