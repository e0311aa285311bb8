"""Placement of instances and routers on routed networks."""
