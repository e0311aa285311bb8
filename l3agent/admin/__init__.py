"""What operators see of the running agent, and can ask of it."""
