"""Nova and Placement beside the lab's Neutron, for tests of routed networks."""
