"""The keeper: a process in a container of its own that starts and signals the daemons for the agent."""
