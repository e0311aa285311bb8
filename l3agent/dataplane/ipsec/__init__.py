"""Gives each router's charon its tunnels, through VICI, and learns how they fare."""
