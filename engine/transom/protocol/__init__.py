"""All that crosses between the caller's process and the engine's."""
