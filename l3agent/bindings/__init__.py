"""The binding model as seen from outside the server: its rules, and the REST side of `l3agent bindings`."""
