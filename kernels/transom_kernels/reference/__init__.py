"""Plain torch: the definition of each operation, and the fallback for other devices."""
