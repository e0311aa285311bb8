"""A small cloud in namespaces: a scripted Neutron, hosts that run the real code, and guests."""
