"""Which pages each sequence holds. Integers only: the bytes are in the runner's arena."""
