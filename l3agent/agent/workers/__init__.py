"""The work that waits or takes long. It runs off the loop, from frozen values, and returns its result."""
