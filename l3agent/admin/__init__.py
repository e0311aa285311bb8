"""What operators see of the agent, and can ask of it."""
