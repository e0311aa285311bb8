"""The agent: one loop that owns all its state, and workers that do its I/O."""
