"""A drop-in replacement for OpenStack's neutron-l3-agent."""

__version__ = "0.1.0"
