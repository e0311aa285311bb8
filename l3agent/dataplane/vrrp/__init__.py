"""What the agent does about VRRP beside keepalived. A failover needs none of it."""
