"""All that a router can have beyond routing and NAT.

Each feature is a module or a package, with both its halves.
"""
