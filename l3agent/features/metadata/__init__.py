"""The metadata proxy: a few haproxies that all routers share."""
