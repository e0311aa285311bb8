"""A drop-in replacement for OpenStack's neutron-l3-agent."""

__version__ = "0.2.0"
