"""The whole agent in simulated time, with no thread and no kernel."""
