"""Tempest's and neutron-tempest-plugin's tests of routers, in a lab behind Keystone."""
