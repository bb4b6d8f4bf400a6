"""Messages and tools, in the one shape that every protocol is read into."""
