"""API extensions. Neutron loads every module here, by its file name."""
