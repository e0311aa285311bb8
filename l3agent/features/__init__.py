"""All that a router can have beyond routing and NAT. Each feature is one module or package."""
