"""Links, addresses, routes, rules, neighbours and sysctls: a module per kind of object."""
