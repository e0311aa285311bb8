"""HA routers: keepalived and conntrackd, and what the agent does about VRRP beside them."""
