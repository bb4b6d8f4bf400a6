"""From a hub id, folder or GGUF file to one model description and its weights."""
