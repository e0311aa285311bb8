"""keepalived, conntrackd, radvd and haproxy.

The daemons outlive the agent. All that is known about them is read from their files and from /proc, so
starting, adopting and respawning are one path.
"""
