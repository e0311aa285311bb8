"""Follows a packet through this host's namespaces, without sending one."""
