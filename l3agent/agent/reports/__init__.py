"""What the server and the log are told. This runs on the loop, as `core` does."""
