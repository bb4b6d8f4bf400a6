"""Which sequences run in each step, and which pages they hold. Integers only."""
