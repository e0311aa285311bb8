"""Interface drivers: they bring a Neutron port's device into a namespace, and take it away."""
