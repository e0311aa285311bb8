"""Calls to the Neutron server, and notifications from it."""
