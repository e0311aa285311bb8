"""Reads the host, compares it with the wanted state, and writes the difference. Runs privileged."""
