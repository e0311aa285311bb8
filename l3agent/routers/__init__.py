"""Components: pure decisions from the server's data to the state that a namespace should have."""
