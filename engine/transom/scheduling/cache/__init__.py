"""Which pages each sequence holds. The bytes are in the runner's arena."""
