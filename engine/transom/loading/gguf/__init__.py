"""GGUF files: the container, its metadata and its block types."""
