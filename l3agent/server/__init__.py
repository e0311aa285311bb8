"""What runs inside the Neutron server. The only package that imports `neutron`."""
