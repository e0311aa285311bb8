"""The agent's state and decisions. It runs on the loop, with no thread, no I/O and no clock of its own."""
